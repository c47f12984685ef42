"""The embedded client with its caller's arrays on the GPU.

On the emulator, the host's memory is the device's, so any DLPack array but NumPy's counts as there.
"""

import gc
import importlib
import sys
import types
import weakref
from unittest import mock

import numpy as np
import pytest

import tensorwire
from tensorwire import FailedPreconditionError, InvalidArgumentError
from tensorwire_server.engine import selection
from tests.backends.cuda.backends import cuda_backend


class Foreign:
    """An array of some other library, which has only DLPack."""

    def __init__(self, array, device=None):
        self.array, self.device, self.streams = array, device, []

    def __dlpack__(self, **options):
        self.streams.append(options.get("stream"))
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device or self.array.__dlpack_device__()


class Card:
    """An embedded client, and its back end."""

    def __init__(self, target):
        backend = cuda_backend(target)
        make = selection.CANDIDATES["cuda"][0] if target == "gpu" else lambda threads: backend
        with mock.patch.dict(selection.CANDIDATES, cuda=(make, "")):
            self.client = tensorwire.embedded(backend="cuda")
        self.backend = self.client._transport._engine.backend
        self.xp = self.backend.xp
        self.torch_device = "cuda" if target == "gpu" else "cpu"

    def read(self, array):
        assert type(array) is self.xp.ndarray
        return self.backend.to_host(array)

    def watch_transfers(self, monkeypatch):
        """A list of the bytes of each array that goes to or from the host."""
        sizes, up, down = [], self.backend.to_device, self.backend.all_to_host

        def to_device(array):
            sizes.append(array.nbytes)
            return up(array)

        def all_to_host(arrays):
            sizes.extend(array.nbytes for array in arrays)
            return down(arrays)

        monkeypatch.setattr(self.backend, "to_device", to_device)
        monkeypatch.setattr(self.backend, "all_to_host", all_to_host)
        return sizes


@pytest.fixture(scope="module", params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def card(request):
    with (card := Card(request.param)).client:
        yield card


@pytest.fixture
def gpu():
    with (card := Card("gpu")).client:
        yield card


@pytest.mark.parametrize("wrap", [lambda array: array, Foreign], ids=["own", "foreign"])
def test_nothing_goes_through_the_host(card, rng, monkeypatch, wrap):
    client, (x, y) = card.client, rng.standard_normal((2, 40, 3), np.float32)
    calls = [
        lambda x, y: [client.cross(x, y)],
        lambda x, y: [client.cdist(x, y, p=1)],
        lambda x, y: client.knn(x, y, 3),
        lambda x, y: client.knn(x, y, 3, progress=lambda done, total: None),
    ]
    expected = [call(x, y) for call in calls]
    on_device = [wrap(card.xp.asarray(each)) for each in (x, y)]
    with monkeypatch.context() as patch:
        transfers = card.watch_transfers(patch)
        found = [call(*on_device) for call in calls]
    assert transfers == []
    np.testing.assert_equal([[*map(card.read, each)] for each in found], [*map(list, expected)])


def test_an_operand_is_read_where_it_lies(card, monkeypatch):
    x, launch, read = card.xp.empty((8, 3), np.float32), card.backend.launch, []

    def launching(variant, grid, block, arguments):
        read.append(arguments[0].data.ptr)
        launch(variant, grid, block, arguments)

    monkeypatch.setattr(card.backend, "launch", launching)
    card.client.cross(Foreign(x), x)
    assert read == [x.data.ptr]


def test_one_operand_on_the_device_keeps_all_results_there(card, rng):
    client, rows = card.client, rng.standard_normal((50, 4), np.float32)
    client.put("rows", rows)
    query, expected = card.xp.asarray(rows[7]), client.knn(rows[7], "rows", 2)
    for corpus in ("rows", rows):
        np.testing.assert_equal([*map(card.read, client.knn(query, corpus, 2))], [*expected])
    p = client.pipeline()
    picked = p.get("rows", indices=p.knn(query, "rows", 2).indices)
    picked, written = p.run(picked, p.put("query", query))
    np.testing.assert_array_equal(card.read(picked), rows[expected.indices])
    assert written.shape == (4,)
    np.testing.assert_array_equal(client.get("query"), rows[7])


def test_all_pairs_of_rows_on_the_device(card, monkeypatch):
    rows = card.xp.asarray(np.float32([[0] * 99, [5] * 99, [0] * 99]))
    with monkeypatch.context() as patch:
        transfers = card.watch_transfers(patch)
        found = card.client.find_duplicates(rows, 1)
    assert max(transfers) < 99 * 4
    assert [card.read(each).tolist() for each in found] == [[2], [0], [0]]
    rows[1, 7] = np.inf
    with pytest.raises(InvalidArgumentError, match="x must be finite, got inf in row 1"):
        card.client.find_duplicates(rows, 1)


def test_the_store_and_collections_take_a_copy(card):
    client, rows = card.client, card.xp.asarray(np.float32([[0, 0], [3, 4]]))
    client.put("copied", Foreign(rows))
    collection = client.create_collection("c", 2, dtype="float32")
    collection.upsert(["near", "far"], rows)
    assert collection.search(rows[1], 1).ids.tolist() == ["far"]
    rows.fill(9)
    assert client.get("copied").tolist() == [[0, 0], [3, 4]]
    assert collection.search([0, 0], 2).distances.tolist() == [0, 5]


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.T,
        lambda a: a[::2, 1:4],
        lambda a: a[::-1],
        lambda a: a.reshape(-1)[1:10].reshape(3, 3),
        lambda a: a[:0],
        lambda a: a[2, 3, ...],
    ],
    ids=["transposed", "sliced", "reversed", "unaligned", "empty", "no axes"],
)
def test_any_layout(card, view):
    host = np.arange(35, dtype=np.float32).reshape(5, 7)
    whole = card.xp.asarray(host)
    for given in (view(whole), Foreign(view(whole))):
        np.testing.assert_array_equal(card.read(card.client.cast(given, "float64")), view(host))
        assert card.read(card.client.max_abs(given)) == abs(view(host)).max(initial=0)
    np.testing.assert_array_equal(card.read(whole), host)


def test_a_boolean_may_hold_any_byte(card):
    flags = card.xp.asarray(np.uint8([0, 1, 7])).view(np.bool_)
    assert card.read(card.client.reshape(flags, (3,))).view(np.uint8).tolist() == [0, 1, 1]


def test_a_result_shares_memory_with_nothing(card):
    client, host = card.client, np.arange(6, dtype=np.float32)
    mine = card.xp.asarray(host)
    client.put("kept", host)

    def unchanged():
        p = client.pipeline()
        same = [p.reshape(p.cast(x, "float32"), (2, 3)) for x in (mine, "kept", host) * 2]
        return p.run(*same, *(p.reshape(each, (2, 3)) for each in same))

    for _ in range(2):
        for result in (*unchanged(), client.reshape(mine, (2, 3))):
            np.testing.assert_array_equal(card.read(result).ravel(), host)
            result.fill(-1)
    np.testing.assert_array_equal(card.read(mine), host)


def test_it_keeps_no_array(card):
    x = card.xp.empty((4, 3), np.float32)
    kept = weakref.ref(getattr(x, "memory", x))
    result = card.client.cross(Foreign(x), x)
    gc.disable()
    try:
        del x
        assert kept() is None
    finally:
        gc.enable()
    assert result.shape == (4, 3)


def test_refusals_name_the_argument(card):
    class Unwilling(Foreign):
        def __dlpack__(self, **options):
            raise BufferError("it is sparse")

    x = card.xp.empty(3, np.float32)
    cases = [
        (card.xp.empty(3, np.complex64), "y must hold booleans, .* got complex64"),
        (Unwilling(x), "y cannot be read as a tensor: it is sparse"),
    ]
    if not np.__version__.startswith("1."):  # The emulator's arrays are NumPy's, which end at 32.
        cases.append((card.xp.empty((1,) * 33, np.float32), "y may have at most 32 axes, got 33"))
    for y, fault in cases:
        with pytest.raises(InvalidArgumentError, match=f"^cross: {fault}"):
            card.client.cross(x, y)


def test_a_closed_client_says_so():
    (card := Card("emulated")).client.close()
    with pytest.raises(FailedPreconditionError, match="closed"):
        card.client.max_abs(card.xp.empty(3, np.float32))


@pytest.mark.parametrize("device", [(2, 1), (13, 0)], ids=["another GPU", "managed memory"])
def test_an_array_on_another_device_is_copied(card, local_client, device):
    elsewhere = Foreign(None, device=device)
    elsewhere.get = lambda: np.float32([1, -2])
    for client in (card.client, local_client):
        found = client.max_abs(elsewhere)
        assert (type(found), found) == (np.ndarray, 2)


@pytest.mark.gpu
def test_a_remote_client_copies(gpu, local_client):
    x = gpu.xp.asarray(np.float32([1, -2]))
    assert [local_client.max_abs(each) for each in (x, Foreign(x))] == [2, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("progress", [None, lambda done, total: None], ids=["here", "on a thread"])
def test_a_call_runs_on_its_callers_stream(gpu, monkeypatch, progress):
    cuda, launch, streams = gpu.xp.cuda, gpu.backend.launch, set()

    def launching(*arguments):
        streams.add(cuda.get_current_stream().ptr)
        launch(*arguments)

    monkeypatch.setattr(gpu.backend, "launch", launching)
    for stream in (cuda.Stream.null, cuda.Stream(non_blocking=True)):
        with stream:
            x = Foreign(gpu.xp.asarray(np.float32([[0], [1], [5]])) * 2)
            found = gpu.client.knn(None, x, 1, progress=progress)
            assert cuda.get_current_stream() is stream
            assert found.distances.get().ravel().tolist() == [2, 2, 8]
        assert (x.streams, streams.pop(), streams) == ([stream.ptr or 1], stream.ptr, set())


@pytest.mark.gpu
def test_a_stream_that_the_caller_uses_stays_current(gpu):
    cuda, x = gpu.xp.cuda, np.float32([1, 0, -2])
    try:
        stream = cuda.Stream(non_blocking=True).use()
        for given in (x, gpu.xp.asarray(x), gpu.xp.asarray(x)[::2]):
            assert gpu.client.max_abs(given) == 2
            assert cuda.get_current_stream() is stream
    finally:
        cuda.Stream.null.use()


@pytest.mark.gpu
def test_a_threads_own_stream_is_not_named_on_another_thread(gpu):
    """With ``progress``, a call has a thread of its own."""
    with gpu.xp.cuda.Stream.ptds:
        x = Foreign(gpu.xp.asarray(np.float32([[0], [1], [5]])))
        found = gpu.client.knn(None, x, 1, progress=lambda done, total: None)
        assert found.distances.get().ravel().tolist() == [1, 1, 4]
    assert x.streams == [1]


@pytest.mark.gpu
def test_what_a_library_exported_outlives_the_copy_that_reads_it(gpu, monkeypatch):
    """Its library would reuse the memory at once, perhaps on another stream."""
    exported, alive, launch = [], [], gpu.backend.launch

    class Temporary(Foreign):
        def __dlpack__(self, **options):
            exported.append(weakref.ref(made := self.array.T.copy().T))
            return made.__dlpack__(**options)

    def launching(*arguments):
        alive.append(exported[0]() is not None)
        launch(*arguments)

    monkeypatch.setattr(gpu.backend, "launch", launching)
    x = gpu.xp.asarray(np.float32([[1, 0, 0], [0, 0, 1]]))
    assert gpu.client.cross(Temporary(x), x[::-1]).get().tolist() == [[0, -1, 0], [0, 1, 0]]
    assert (alive, exported[0]()) == ([True], None)


@pytest.mark.gpu
def test_a_call_is_refused_while_a_cuda_graph_is_captured(gpu, monkeypatch):
    x = gpu.xp.asarray(np.float32([1, -2]))
    with gpu.xp.cuda.Stream() as stream:
        monkeypatch.setattr(stream, "is_capturing", lambda: True)
        with pytest.raises(FailedPreconditionError, match=r"^max_abs: .* CUDA graph"):
            gpu.client.max_abs(x)
    assert gpu.client.max_abs(x) == 2


@pytest.mark.gpu
def test_a_tensor_brings_pytorchs_stream(gpu, monkeypatch):
    """The other operands' libraries are then told to make that stream wait."""
    theirs = gpu.xp.cuda.Stream(non_blocking=True)
    current = mock.Mock(return_value=types.SimpleNamespace(cuda_stream=theirs.ptr))
    pytorch = mock.Mock(Tensor=Foreign, **{"cuda.current_stream": current})
    monkeypatch.setitem(sys.modules, "torch", pytorch)
    x, y = (Foreign(gpu.xp.asarray(np.float32(each))) for each in ([1, 0, 0], [0, 1, 0]))
    x.is_cuda, x.dtype, y.dtype = True, None, None
    x.resolve_neg, y.resolve_neg = lambda: x, lambda: y
    assert gpu.client.cross(x, y).get().tolist() == [0, 0, 1]
    assert x.streams == y.streams == [theirs.ptr]


@pytest.fixture
def torch(card):
    module = importlib.import_module("torch")
    importlib.import_module("tensorwire.torch")
    if card.torch_device == "cuda" and not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


@pytest.mark.slow
@pytest.mark.parametrize("op", ["cdist", "cos_sim", "cross", "knn", "hsigmoid_loss"])
def test_torch_on_the_device(card, torch, embedded_client, monkeypatch, rng, op):
    arrays, labels = rng.standard_normal((2, 20, 3), np.float32), rng.integers(0, 21, 20)

    def both_passes(client, device):
        x, y = (torch.tensor(each, device=device, requires_grad=True) for each in arrays)
        code = tensorwire.SimpleCode(torch.tensor(labels, device=device), 21)
        given = {"knn": (x, y, 2), "hsigmoid_loss": (x, code, y)}.get(op, (x, y))
        result = getattr(tensorwire.torch, op)(client, *given)
        (result := result[0] if op == "knn" else result).sum().backward()
        assert result.device == x.grad.device == x.device
        return [each.cpu() for each in (result, x.grad, y.grad)]

    transfers = card.watch_transfers(monkeypatch)
    found = both_passes(card.client, card.torch_device)
    assert max(transfers, default=0) <= 16  # Only flags, and the extremes of indices.
    torch.testing.assert_close(found, both_passes(embedded_client, "cpu"))


@pytest.mark.slow
def test_tensors_that_pytorch_does_not_export_as_they_are(card, torch):
    x = torch.tensor([1.0, -2.0], device=card.torch_device)
    for given in (x.bfloat16(), x.clone().requires_grad_(), torch._neg_view(-x)):
        assert card.read(card.client.cast(given, "float64")).tolist() == [1, -2]
    (p := card.client.pipeline()).max_abs(x)
    x += 1
    with pytest.raises(InvalidArgumentError, match="x has changed since an earlier step"):
        p.max_abs(x)
