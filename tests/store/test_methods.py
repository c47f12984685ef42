"""Each method of the store, and what it refuses, embedded and on a server."""

import numpy as np
import pytest

import tensorwire
from tensorwire import FailedPreconditionError, InvalidArgumentError, NotFoundError
from tensorwire.arguments import WIRE_TYPES
from tests.store.harness import assert_same, names, refused
from tests.support.service import empty

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
WRITES = {
    "put": lambda client, **options: client.put("t", TABLE + 1, **options),
    "append": lambda client, **options: client.append("t", TABLE, **options),
    "set_rows": lambda client, **options: client.set_rows("t", [1], [[9, 9, 9]], **options),
    "add_to_rows": lambda client, **options: client.add_to_rows("t", [1], [[9, 9, 9]], **options),
    "delete": lambda client, **options: client.delete("t", **options),
}


@pytest.fixture(params=["embedded", "server"])
def opened(request, tmp_path):
    """A client, and its data folder."""
    if request.param == "server":
        server = request.getfixturevalue("server")
        with server.client(timeout=60) as client:
            yield client, server.data
        return
    with tensorwire.embedded(backend="numpy", data_dir=tmp_path, memory_limit="64MiB") as client:
        yield client, tmp_path
        empty(client)
        assert client.info().memory_used == 0


@pytest.fixture
def client(opened):
    return opened[0]


@pytest.fixture
def data(opened):
    return opened[1]


@pytest.mark.parametrize("persistent", [False, True])
def test_every_type_and_shape_comes_back(client, data, rng, persistent):
    cases = [rng.integers(0, 99, (3, 2)).astype(dtype) for dtype in WIRE_TYPES]
    cases += [rng.random(shape) for shape in [(), (0,), (0, 3), (3, 0), (1,) * 32, (300_001,)]]
    cases += [np.array([np.nan, -0.0, np.inf], np.float16), TABLE.T, TABLE.astype(">f4")]
    for array in cases:
        stored = client.put("t", array, persistent=persistent)
        assert (stored.name, stored.shape, stored.persistent) == ("t", array.shape, persistent)
        assert client.list_tensors() == [stored]
        assert_same(client.get("t"), array)
        if persistent:
            assert_same(np.load(data / "t.npy"), array)


def test_get_picks_rows(client):
    client.put("t", TABLE)
    client.put("rows", np.array([3, 0, 3], np.uint8))
    assert_same(client.get("t", indices=[2, 2, 0]), TABLE[[2, 2, 0]])
    assert_same(client.get("t", indices="rows"), TABLE[[3, 0, 3]])
    assert_same(client.get("t", indices=[]), TABLE[:0])
    streamed = np.arange(200_000) % 4
    assert_same(client.get("t", indices=streamed), TABLE[streamed])


def test_list_is_sorted_and_delete_forgives(client):
    for name in ("b", "a.1", "B", "9-_", "x" * 128):
        client.put(name, 1)
    client.delete("b")
    client.delete("never")
    assert names(client) == ["9-_", "B", "a.1", "x" * 128]
    with refused(NotFoundError, "get: no tensor is stored as 'b'"):
        client.get("b")


@pytest.mark.parametrize("name", ["", ".a", "-a", "a/b", "../a", "a b", "a\n", "é", "x" * 129])
def test_bad_names_are_refused(client, name):
    for call in (
        lambda: client.put(name, 1, persistent=True),
        lambda: client.append(name, [1]),
        lambda: client.set_rows(name, [0], [1]),
        lambda: client.get(name),
        lambda: client.delete(name),
        lambda: client.put("copy", name),
    ):
        with refused(InvalidArgumentError, "name must be 1 to 128"):
            call()


def test_a_copy_is_its_own_tensor(client):
    client.put("copy", client.put("t", TABLE, persistent=False), persistent=False)
    client.set_rows("t", [0], [[7, 7, 7]])
    client.append("copy", "copy")
    assert_same(client.get("copy"), np.vstack([TABLE, TABLE]))
    client.put("rows", [3, 2, 1, 0])
    client.set_rows("t", "rows", "t")
    assert_same(client.get("t"), np.vstack([TABLE[:0:-1], np.float32([[7, 7, 7]])]))
    with refused(NotFoundError, "'missing'"):
        client.put("copy", "missing")


@pytest.mark.parametrize("persistent", [False, True])
def test_appends_add_up(client, data, rng, persistent):
    expected = np.empty((0, 2, 5), np.float32)
    client.put("t", expected, persistent=persistent)
    for count in (0, 1, 1, 1, 7, 0, 90, 1, 30_000, 1):
        values = rng.random((count, 2, 5))
        expected = np.concatenate([expected, values.astype(np.float32)])
        stored = client.append("t", values)
        assert (stored.shape, stored.persistent) == (expected.shape, persistent)
        assert_same(client.get("t"), expected)
        if persistent:
            assert_same(np.load(data / "t.npy"), expected)


def test_append_creates_a_tensor(client):
    client.append("t", TABLE)
    assert_same(client.get("t"), TABLE)


def test_persistent_applies_only_to_a_tensor_that_append_creates(client, data):
    client.put("memory", TABLE, persistent=False)
    with refused(FailedPreconditionError, "an append cannot make it persistent"):
        client.append("memory", TABLE, persistent=True)
    assert not client.append("memory", TABLE).persistent
    assert client.append("file", TABLE, persistent=True).persistent
    assert client.append("file", TABLE, persistent=False).persistent
    assert_same(np.load(data / "file.npy"), np.vstack([TABLE, TABLE]))


def test_stat_describes_one_tensor(client):
    stored = client.put("t", TABLE)
    assert client.stat("t") == client.stat(stored) == stored
    with refused(NotFoundError, "stat: no tensor is stored as 'other'"):
        client.stat("other")


def test_the_last_of_repeated_indices_is_set(client):
    client.put("t", np.zeros(4, np.int16), persistent=False)
    client.set_rows("t", [3, 1, 3, 3], [5, 6, 7, 8.0])
    client.set_rows("t", [], [])
    assert_same(client.get("t"), np.int16([0, 6, 0, 8]))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int16", "int64"])
def test_repeated_indices_add_up(client, rng, dtype):
    table = rng.integers(-99, 99, (9, 2, 3)).astype(dtype)
    indices, values = rng.integers(0, 8, 40), rng.integers(-9, 9, (40, 2, 3))
    expected = table.astype(np.float64)
    for index, value in zip(indices, values, strict=True):
        expected[index] -= 3 * value
    client.put("t", table, persistent=False)
    client.add_to_rows("t", indices, values, scale=-3)
    assert_same(client.get("t"), expected.astype(dtype))


@pytest.mark.parametrize(
    ("dtype", "start", "values", "scale", "total"),
    [
        ("float32", 2**24, [1.0] * 4, 1, 2**24 + 4),
        ("float32", 5, [1.0], 0, 5),
        ("int64", 2**63 - 2, [1], 1, 2**63 - 1),
        ("uint64", 2**64 - 2, [2, -1], 1, 2**64 - 1),
        ("uint8", 200, [100, 100], -1, 0),
        ("int64", 2**63 - 1, [1], 1, None),
        ("int64", 0, [2**62] * 4, 1, None),
        ("uint64", 0, [-1], 1, None),
        ("uint8", 200, [56], 1, None),
        ("int8", 0, [2**62 + 256, -(2**62)], 1, None),
        ("int64", 0, [2**62 + 4, -(2**62)], 2**62, None),
        ("int32", 0, [0.5], 1, None),
        ("int32", 0, [1], 0.5, None),
        ("float16", 60_000, [60_000.0], 1, None),
        ("float64", 1e308, [1e308], 1, None),
        ("float64", 0, [1e308, 1e308], 1, None),
        ("float32", 0, [1e30], 1e300, None),
        ("float64", 1, [np.inf], 1, np.inf),
    ],
)
def test_sums_are_exact_or_refused(client, dtype, start, values, scale, total):
    client.put("t", np.array([start], dtype), persistent=False)
    if total is None:
        with refused(InvalidArgumentError, "must fit"):
            client.add_to_rows("t", [0] * len(values), values, scale=scale)
    else:
        client.add_to_rows("t", [0] * len(values), values, scale=scale)
    assert_same(client.get("t"), np.array([start if total is None else total], dtype))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("int8", 128), ("uint8", -1), ("int32", 0.5), ("int64", np.nan), ("bool", 2), ("f2", 1e6)],
)
def test_a_lossy_cast_changes_nothing(client, data, dtype, value):
    start = np.ones(2, dtype)
    before = [client.put("file", start, persistent=True), client.put("t", start, persistent=False)]
    late = np.append(np.ones(70_000, int), value)
    for call in (
        lambda: client.append("t", late),
        lambda: client.append("file", late),
        lambda: client.set_rows("t", [0, 1], [0, value]),
    ):
        with refused(InvalidArgumentError, f"values must fit {start.dtype}, got {value}"):
            call()
    assert client.list_tensors() == before
    assert_same(client.get("t"), start)
    assert_same(np.load(data / "file.npy"), start)


def test_bad_shapes_and_indices_change_nothing(client):
    before = [
        client.put("bits", [True], persistent=False),
        client.put("scalar", 1.0, persistent=False),
        client.put("t", TABLE, persistent=False),
    ]
    row = [[1, 2, 3]]
    for text, call in {
        r"match the stored shape \(4, 3\).*got \(3,\)": lambda: client.append("t", [1, 2, 3]),
        "values must have an axis of rows": lambda: client.append("new", 1),
        "append: 'scalar' must have rows": lambda: client.append("scalar", [1]),
        "get: 'scalar' must have rows": lambda: client.get("scalar", indices=[0]),
        "set_rows: 'scalar' must have rows": lambda: client.set_rows("scalar", [0], [1]),
        r"must be in \[0, 4\), got 4": lambda: client.set_rows("t", [0, 4], row * 2),
        r"must be in \[0, 4\), got -1": lambda: client.add_to_rows("t", [-1], row),
        r"get: indices must be in \[0, 4\)": lambda: client.get("t", indices=[2**62]),
        "must hold whole numbers, got 0.5": lambda: client.set_rows("t", [0.5], row),
        "must hold integers, got bool": lambda: client.get("t", indices=[True] * 4),
        "may have 32 axes": lambda: client.get("t", indices=np.zeros((1,) * 32, int)),
        r"to shape \(2, 3\), got \(3, 3\)": lambda: client.add_to_rows("t", [0, 1], row * 3),
        "'bits' must hold numbers": lambda: client.add_to_rows("bits", [0], [1]),
    }.items():
        with refused(InvalidArgumentError, text):
            call()
    assert client.list_tensors() == before
    assert_same(client.get("t"), TABLE)


@pytest.mark.parametrize("method", ["set_rows", "add_to_rows"])
def test_row_updates_need_a_tensor_in_memory(client, method):
    with refused(NotFoundError, "no tensor is stored as 't'"):
        WRITES[method](client)
    client.put("t", TABLE)
    with refused(FailedPreconditionError, "'t' is persistent; .* put it with persistent=False$"):
        WRITES[method](client)
    client.put("t", "t", persistent=False)
    WRITES[method](client)


@pytest.mark.parametrize("method", WRITES)
def test_if_version_lets_a_write_happen_once(client, method):
    first = client.put("t", TABLE, persistent=False)
    for wrong in ("", "other"):
        with refused(FailedPreconditionError, first.version, "VERSION_MISMATCH"):
            WRITES[method](client, if_version=wrong)
    assert client.list_tensors() == [first]
    WRITES[method](client, if_version=first.version)
    after = client.list_tensors()
    assert after != [first]
    with refused(FailedPreconditionError, "if_version is", "VERSION_MISMATCH"):
        WRITES[method](client, if_version=first.version)
    assert client.list_tensors() == after


def test_a_version_is_never_used_again(client):
    versions = []
    for _ in range(2):
        versions.append(client.append("t", TABLE, if_version="", persistent=False).version)
        versions.append(client.put("t", TABLE).version)
        versions.append(client.append("t", TABLE[:0]).version)
        versions.append(client.set_rows("t", [0], TABLE[:1]).version)
        client.delete("t")
    assert len(set(versions)) == 8


def test_indices_have_any_shape_and_values_broadcast(client):
    client.put("t", TABLE, persistent=False)
    indices, expected = np.array([[3, 0], [3, 3]]), TABLE.copy()
    assert_same(client.get("t", indices=indices), TABLE[indices])
    assert_same(client.get("t", indices=2), TABLE[2])
    for values in (2.0, [1, 2, 3], [[1], [2]], np.arange(6).reshape(2, 1, 3)):
        client.add_to_rows("t", indices, values, scale=2)
        np.add.at(expected, indices, 2 * np.float32(values))
        assert_same(client.get("t"), expected)
    client.set_rows("t", indices, [[[5]], [[6]]])
    assert_same(client.get("t"), np.float32([[5] * 3, *TABLE[1:3], [6] * 3]))
