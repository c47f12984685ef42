"""``-o @NAME``: results that stay on the server."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from tensorwire.wire.replies import Reply


@pytest.fixture(autouse=True)
def inputs(rng):
    for name in "xy":
        np.save(f"{name}.npy", rng.standard_normal((5, 3), np.float32))


@pytest.mark.parametrize(
    "command",
    [
        "knn x.npy @y -k 2 --exclude 1",
        "knn @y",
        "radius-search x.npy y.npy -r 2",
        "cdist x.npy",
        "cdist x.npy @y -p 1",
        "cos-sim x.npy @y",
        "cross x.npy @y",
        "quantize @y --channel-axis 0",
        "transpose x.npy",
        "matmul x.npy @y --transpose-y",
        "get y --rows 3,0",
        "get y",
    ],
)
def test_the_server_holds_what_an_archive_would(cli, served, command):
    served.put("y", np.load("y.npy"))
    cli.ok(f"{command} -o out.npz")
    described = cli.ok(f"{command} -o @out").splitlines()[1:]
    with np.load("out.npz") as archive:
        names = [f"out.{field}" for field in archive] if len(archive) > 1 else ["out"]
        assert [row.split(",")[0] for row in described] == names
        for name, expected in zip(names, archive.values(), strict=True):
            np.testing.assert_array_equal(served.get(name), expected, strict=True)


def test_the_result_never_comes_down(cli, served, monkeypatch):
    sizes, add = [], Reply.add
    monkeypatch.setattr(Reply, "add", lambda self, data: (sizes.append(len(data)), add(self, data)))
    np.save("x.npy", np.ones((1000, 1), np.float32))
    assert "d,1000x1000,float32" in cli.ok("cdist x.npy -o @d")
    assert 0 < sum(sizes) < 1000


def test_stored_codes_can_be_dequantized(cli, served):
    cli.ok("quantize x.npy -o @q")
    cli.ok("dequantize @q -o @back")
    np.testing.assert_allclose(served.get("back"), np.load("x.npy"), atol=1e-4)


def test_several_outputs_are_stored_all_or_none(cli, served):
    name = "n" * (128 - len(".codes"))  # Too long with ".max_abs".
    assert "name must be" in cli.error(f"quantize x.npy -o @{name}")
    assert served.list_tensors() == []


def test_a_private_server_keeps_the_result_on_disk_or_refuses(cli):
    assert "pass --server ADDRESS or --data-dir" in cli.error("transpose x.npy -o @t")
    cli.ok("transpose x.npy -o @t --data-dir d")
    np.testing.assert_array_equal(np.load("d/t.npy"), np.load("x.npy").T)


def test_a_files_extension_means_a_file_and_a_model_needs_one(cli, served):
    cli.ok("transpose x.npy -o @t.npy")
    assert np.load("@t.npy").shape == (3, 5)
    save_file({"a": np.eye(2), "b": np.eye(2)}, "m.safetensors")
    assert "a whole model needs a .safetensors file" in cli.error("quantize m.safetensors -o @m")
    assert served.list_tensors() == []
