"""Each command against a real server, with this process as the command line."""

import io
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from tensorwire.cli import distances, search
from tensorwire.cli.server import Server


def save(**arrays):
    for name, array in arrays.items():
        np.save(f"{name}.npy", array)


def table(text):
    return np.loadtxt(io.StringIO(text), delimiter=",", ndmin=2)


def exact_cdist(x, y, p=2):
    return np.linalg.norm(x.astype(float)[..., :, None, :] - y[..., None, :, :], p, axis=-1)


@pytest.fixture
def line(served):
    """Points at 0, 1, 3 and 7 on a line, and two queries."""
    save(corpus=np.float32([[0], [1], [3], [7]]), queries=np.float32([[2.5], [7]]))


@pytest.fixture
def calls(monkeypatch):
    """The names of the client's methods, as the command calls them."""
    made, call = [], Server.call

    def recording(self, method, *arguments, **options):
        made.append(method)
        return call(self, method, *arguments, **options)

    monkeypatch.setattr(Server, "call", recording)
    return made


def test_knn_as_csv_and_as_an_archive(cli, line):
    assert cli.ok("knn queries.npy corpus.npy -k 2").splitlines() == [
        "query,rank,index,distance",
        *("0,1,2,0.5", "0,2,1,1.5", "1,1,3,0.0", "1,2,2,4.0"),
    ]
    cli.ok("knn queries.npy corpus.npy -k 2 --metric sqeuclidean -o found.npz")
    with np.load("found.npz") as found:
        assert found["indices"].tolist() == [[2, 1], [3, 2]]
        assert found["distances"].tolist() == [[0.25, 2.25], [0, 16]]


@pytest.mark.parametrize(
    ("arguments", "nearest"),
    [
        ("corpus.npy", [1, 0, 1, 2]),
        ("one.npy @line", [2]),
        ("queries.npy @line --exclude 1-2", [0, 3]),
        ("queries.npy corpus.npy --exclude gone.txt", [1, 1]),
        ("queries.npy corpus.npy --mask keep.csv", [1, 3]),
        ("queries.npy corpus.npy --exclude 0-3", []),
        ("queries.npy @line --include 0-1", [1, 1]),
        ("queries.npy corpus.npy --include gone.txt --exclude 3", [2, 2]),
    ],
)
def test_knn_inputs_and_filters(cli, line, served, arguments, nearest):
    served.put("line", np.load("corpus.npy"))
    save(one=np.float32([2.5]))
    Path("gone.txt").write_text("2 3\n")
    Path("keep.csv").write_text("keep\n1\n1\n0\n1\n")
    rows = cli.ok(f"knn -k 1 {arguments}").splitlines()[1:]
    assert [int(row.split(",")[2]) for row in rows] == nearest


def test_a_stored_table_serves_as_a_mask_or_as_row_numbers(cli, line):
    Path("marks.csv").write_text("1\n1\n0\n1\n")
    cli.ok("put marks marks.csv")
    assert cli.ok("knn queries.npy corpus.npy -k 1 --mask @marks").splitlines()[1] == "0,1,1,1.5"
    assert cli.ok("knn corpus.npy -k 1 --exclude @marks").splitlines()[1] == "0,1,2,3.0"
    assert cli.ok("get marks --rows @marks") == "1.0\n" * 4


def test_columns_of_a_binary_file_are_not_ignored_silently(cli, line):
    assert cli.call("transpose queries.npy --columns 2") == (
        0,
        "2.5,7.0\n",
        "tensorwire: note: queries.npy: --columns does not apply to it, so all of it is read\n",
    )


def test_packed_bits(cli, served):
    save(hashes=np.uint64([[2**64 - 1], [2**64 - 8]]))
    assert cli.ok("cdist hashes.npy --metric bit_hamming") == "0.0,3.0\n3.0,0.0\n"
    for command in ("knn -k 1", "radius-search -r 3"):
        found = cli.ok(f"{command} hashes.npy --metric bit_hamming")
        assert found.splitlines()[1:] == ["0,1,1,3.0", "1,1,0,3.0"]


def test_radius_search(cli, line):
    assert cli.ok("radius-search queries.npy corpus.npy -r 1.5").splitlines()[1:] == [
        *("0,1,2,0.5", "0,2,1,1.5", "1,1,3,0.0")
    ]
    nearest = cli.ok("radius-search queries.npy corpus.npy -r 1.5 --max-neighbors 1")
    assert nearest.splitlines()[1:] == ["0,1,2,0.5", "1,1,3,0.0"]


@pytest.mark.parametrize("command", ["knn -k 3", "radius-search -r 0.9"])
def test_a_search_in_blocks_gives_the_same_answer(cli, served, monkeypatch, calls, rng, command):
    save(queries=rng.standard_normal((11, 3)))
    served.put("corpus", rng.standard_normal((30, 3)))
    whole = cli.ok(f"{command} queries.npy @corpus")
    monkeypatch.setattr(search, "BLOCK_PRODUCTS", 0)
    monkeypatch.setattr(search, "MIN_BLOCK_QUERIES", 4)
    calls.clear()
    assert cli.ok(f"{command} queries.npy @corpus") == whole
    assert len([method for method in calls if method != "stat"]) == 3


def test_map_coordinates_keep_their_digits(cli, served):
    Path("towns.csv").write_text("town;x;y\nElm;500000,001;4200000\nOak;500000,004;4200000,004\n")
    found = table(cli.ok("cdist towns.csv --columns x,y"))
    np.testing.assert_allclose(found, [[0, 0.005], [0.005, 0]], rtol=1e-6)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        ((9, 2), (5, 2)),
        ((3, 2), (40, 2)),
        ((3, 4, 2), (5, 2)),
        ((9, 2, 1), (9, 3, 1)),
        ((7, 2), (3, 5, 2)),
        ((2, 1, 5, 2), (3, 5, 2)),
    ],
)
def test_cdist_in_blocks(cli, served, monkeypatch, calls, rng, x, y, stored):
    monkeypatch.setattr(distances, "BLOCK_DISTANCES", 16)
    x, y = rng.standard_normal(x), rng.standard_normal(y)
    save(x=x, y=y)
    served.put("x", x)
    served.put("y", y)
    expected, inputs = exact_cdist(x, y, 1), "@x @y" if stored else "x.npy y.npy"
    cli.ok(f"cdist {inputs} -p 1 -o d.npy")
    assert calls.count("cdist") > 1
    assert np.load("d.npy").shape == expected.shape
    np.testing.assert_allclose(np.load("d.npy"), expected, rtol=1e-12)


def test_blocks_reach_text_and_archives_too(cli, served, monkeypatch, rng):
    monkeypatch.setattr(distances, "BLOCK_DISTANCES", 16)
    save(x=(x := rng.standard_normal((7, 2))))
    np.testing.assert_allclose(table(cli.ok("cdist x.npy")), exact_cdist(x, x), rtol=1e-12)
    cli.ok("cdist x.npy -o d.parquet")
    found = pq.read_table("d.parquet")["distances"].to_pylist()
    np.testing.assert_allclose(found, exact_cdist(x, x), rtol=1e-12)
    cli.ok("cdist x.npy -o d.npz")
    with np.load("d.npz") as archive:
        np.testing.assert_allclose(archive["distances"], exact_cdist(x, x), rtol=1e-12)


def test_a_matrix_larger_than_the_memory_of_either_side(cli, monkeypatch, rng):
    monkeypatch.setenv("TENSORWIRE_MEMORY_LIMIT", "48MiB")
    monkeypatch.setenv("TENSORWIRE_THREADS", "1")
    monkeypatch.setattr(distances, "BLOCK_DISTANCES", 1 << 19)
    save(x=(x := rng.standard_normal((4096, 1), np.float32)))
    tracemalloc.start()
    try:
        cli.ok("cdist x.npy -p 1 -o d.npy")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    matrix = np.load("d.npy", mmap_mode="r")
    assert peak < matrix.nbytes / 4 == 16 << 20
    np.testing.assert_allclose(matrix[::315], exact_cdist(x[::315], x, 1), rtol=1e-5)


def test_an_operand_that_changes_between_blocks_gives_no_output(cli, served, monkeypatch, files):
    monkeypatch.setattr(distances, "BLOCK_DISTANCES", 4)
    served.put("y", np.zeros((4, 1)))
    save(x=np.ones((3, 1)))
    call = Server.call

    def meddling(self, method, *arguments, **options):
        if method == "cdist":
            served.add_to_rows("y", [0], [[1.0]])
        return call(self, method, *arguments, **options)

    monkeypatch.setattr(Server, "call", meddling)
    assert "@y changed while it was in use" in cli.error("cdist x.npy @y -o d.npy")
    assert files() == ["x.npy"]


def test_cos_sim(cli, served):
    save(x=np.float32([[3, 4], [0, -2]]), y=np.float32([0, 1]))
    assert cli.ok("cos-sim x.npy y.npy").splitlines() == ["row,similarity", "0,0.8", "1,-1.0"]
    cli.ok("cos-sim x.npy y.npy -o s.npy")
    cli.ok("cos-sim x.npy y.npy -o s.npz")
    np.testing.assert_allclose(np.load("s.npy"), [0.8, -1], rtol=1e-6)
    with np.load("s.npz") as archive:
        assert archive["x_norm"].tolist() == [5, 2]


def test_cross_asks_which_axis_when_it_cannot_know(cli, served):
    save(x=np.eye(3), y=np.eye(3)[[1, 2, 0]])
    assert "pass --axis -1 if each row is a vector" in cli.error("cross x.npy y.npy")
    assert table(cli.ok("cross x.npy y.npy --axis -1")).tolist() == np.eye(3)[[2, 0, 1]].tolist()


def test_quantize_never_loses_its_scale(cli, served):
    save(x=np.float32([[127, -64], [0.5, 2]]))
    assert cli.call("quantize x.npy --dtype int8") == (
        0,
        "127,-64\n0,2\n",
        "tensorwire: max_abs: 127.0\n",
    )
    cli.ok("quantize x.npy --channel-axis 0 -o q.safetensors")
    back = table(cli.ok("dequantize q.safetensors"))
    np.testing.assert_allclose(back, np.load("x.npy"), rtol=1e-4)


def test_matmul_and_transpose(cli, served):
    save(x=(x := np.arange(6.0).reshape(2, 3)), cube=(cube := np.arange(24).reshape(2, 3, 4)))
    product = table(cli.ok("matmul x.npy x.npy --transpose-y --alpha 2"))
    assert product.tolist() == (2 * x @ x.T).tolist()
    cli.ok("transpose cube.npy --axes 2,0,1 -o t.npy")
    np.testing.assert_array_equal(np.load("t.npy"), cube.transpose(2, 0, 1), strict=True)
    assert cli.error("matmul x.npy x.npy").startswith("matmul: ")


def test_the_store(cli, served):
    Path("rows.csv").write_text("a,b\n1,2\n3,4.5\n")
    heading, row = cli.ok("put docs rows.csv --dtype float32").splitlines()
    assert heading == "name,shape,dtype,size,persistent,version"
    version = row.removeprefix("docs,2x2,float32,16,no,")
    cli.ok(f"append @docs rows.csv --if-version {version}")
    assert "version" in cli.error(f"append docs rows.csv --if-version {version}")
    assert "must fit int8, got 4.5" in cli.error("put docs rows.csv --dtype int8")
    cli.ok("put copy @docs")
    assert [row[:8] for row in cli.ok("list").splitlines()[1:]] == ["copy,4x2", "docs,4x2"]
    assert cli.ok("get docs --rows 3,0-1") == "3.0,4.5\n1.0,2.0\n3.0,4.5\n"
    assert "rows 2-4 do not run upwards within the 4 rows" in cli.error("get docs --rows 2-4")
    cli.ok("delete docs")
    assert cli.error("get docs") == "no stored tensor is named 'docs'; see 'tensorwire list'"
    assert "backend: numpy\n" in cli.ok("info")
    assert "--backend is for use without --server" in cli.error("info --backend numba")


def test_a_private_server_keeps_what_it_is_given_or_refuses_it(cli, monkeypatch):
    save(x=np.ones((2, 3)))
    assert "pass --server ADDRESS or --data-dir FOLDER" in cli.error("put docs x.npy")
    monkeypatch.setenv("TENSORWIRE_DATA_DIR", "store")
    cli.ok("append docs x.npy")
    cli.ok("append docs x.npy")
    np.testing.assert_array_equal(np.load("store/docs.npy"), np.ones((4, 3)))
    monkeypatch.setenv("TENSORWIRE_READ_ONLY", "1")
    monkeypatch.setattr(distances, "BLOCK_DISTANCES", 4)
    assert cli.ok("cdist @docs x.npy") == "0.0,0.0\n" * 4


def test_a_terminal_gets_an_aligned_excerpt(cli, line, served, monkeypatch, calls):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr("click.style", lambda text, **styles: text)
    monkeypatch.setenv("COLUMNS", "20")
    assert cli.ok("knn queries.npy corpus.npy -k 1").splitlines() == [
        "query  rank  index  distance",
        "    0     1      2       0.5",
        "    1     1      3         0",
    ]
    monkeypatch.setattr(distances, "BLOCK_DISTANCES", 5000)
    served.put("x", np.arange(100.0)[:, None])
    shown = cli.ok("cdist @x").splitlines()
    assert shown[:3] == ["     0   1   2   3", " 0   0   1   2   3", " 1   1   0   1   2"]
    assert shown[41:] == ["100x100 float64, shown in part; -o FILE or a pipe gets it all"]
    assert calls.count("cdist") == 1
    assert cli.ok("get x").splitlines()[-2] == "39  39"
