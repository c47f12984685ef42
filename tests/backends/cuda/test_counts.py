"""The launches, waits and uploaded bytes of calls, which decide a GPU's latency.

No kernel is run and no page is touched, so the sizes can be those of real use.
"""

import collections
import contextlib
import mmap

import numpy as np
import pytest

from tensorwire import InvalidArgumentError
from tensorwire_server.core.budget import Budget
from tensorwire_server.core.parts import DevicePart, HostPart
from tensorwire_server.ops import cuda_kernels, registry, sized_calls
from tensorwire_server.store.attachments import Attachments
from tests.backends.cuda.emulator.arrays import DeviceArray
from tests.backends.cuda.emulator.backend import EmulatedBackend
from tests.support.in_process import Planned, call_engine, running

MIB = 1 << 20
# Linux's MAP_NORESERVE, without which it refuses a mapping that is larger than memory.
UNRESERVED = 0x4000


def untouched(shape, dtype=np.float32):
    size = int(np.prod(shape))
    pages = mmap.mmap(-1, size * np.dtype(dtype).itemsize + 1, mmap.MAP_PRIVATE | UNRESERVED)
    return np.frombuffer(pages, dtype, size).reshape(shape)


class Uploaded(DeviceArray):
    """Copying it into another device array does nothing."""


class Counting(EmulatedBackend):
    def __init__(self):
        super().__init__(reverse=False)
        self.counts, self.products, self.launched = collections.Counter(), [], set()
        self.xp.empty = lambda shape, dtype: DeviceArray(untouched(shape, dtype))

    def launch(self, variant, grid, block, arguments):
        variant.pack(DeviceArray, arguments)
        self.counts["launches"] += 1
        self.launched.add(variant)

    def multiply(self, x, y, out, add=False):
        self.products.append((x, y))

    def to_device(self, array):
        self.counts["uploaded"] += array.nbytes
        return Uploaded(array)

    def to_host(self, array):
        return self.all_to_host([array])[0]

    def all_to_host(self, arrays):
        self.counts["waits"] += 1
        return [array.memory for array in arrays]

    def of(self, op, **fields):
        self.counts = collections.Counter()
        self.all_to_host([*Planned(op, fields).run(self).values()])
        return self.counts


@pytest.fixture
def card(monkeypatch):
    assign = DeviceArray.__setitem__
    monkeypatch.setattr(
        DeviceArray,
        "__setitem__",
        lambda self, at, value: isinstance(value, Uploaded) or assign(self, at, value),
    )
    return Counting()


def stored(shape, room=1 << 40):
    return HostPart(untouched(shape), attachments=Attachments(Budget(room)))


@pytest.mark.parametrize(
    ("count", "shape", "launches", "waits"),
    [(1, (10**6, 128), 6, 1), (16, (10**7, 768), 10, 1), (1024, (10**7, 768), 60, 2)],
)
def test_a_search_of_a_stored_corpus(card, count, shape, launches, waits):
    search = {"queries": untouched((count, shape[1])), "corpus": stored(shape), "k": 10}
    card.of("knn", **search)
    counts = card.of("knn", **search)
    assert 0 < counts["launches"] <= launches
    assert (counts["waits"], counts["uploaded"]) == (waits, search["queries"].nbytes)


def test_a_shared_pass_takes_the_launches_and_the_wait_of_one_search(card):
    search = {"corpus": stored((10**6, 128)), "k": 10}
    card.of("knn", queries=untouched((16, 128)), **search)
    alone = card.of("knn", queries=untouched((16, 128)), **search)
    planned = Planned("knn", {"queries": untouched(128), **search})
    sharing = planned.plan.sharing
    card.counts = collections.Counter()
    with running(planned.context(card)) as ctx:
        answers = sharing.run(ctx, [(sharing.member, ctx)] * 16)
    assert (card.counts["launches"], card.counts["waits"]) == (alone["launches"], 1)
    assert {type(array) for answer in answers for array in answer.values()} == {np.ndarray}


def test_the_first_search_uploads_the_corpus_once(card):
    corpus, query = stored((MIB, 128)), untouched(128)
    assert card.of("knn", queries=query, corpus=corpus, k=10)["uploaded"] == 512 * MIB + 512


@pytest.mark.parametrize(("room", "least", "most"), [(200, 0, 4), (100, 512, 513)])
def test_a_corpus_that_does_not_fit_travels_only_if_its_codes_do_not(card, room, least, most):
    search = {"queries": untouched(128), "corpus": stored((MIB, 128), room * MIB), "k": 10}
    card.of("knn", **search)
    assert least * MIB < card.of("knn", **search)["uploaded"] <= most * MIB


def test_a_batch_of_clouds_shares_its_launches(card):
    clouds = untouched((16, 2048, 3))
    counts = card.of("knn", queries=clouds.copy(), corpus=clouds, k=1)
    assert (counts["launches"], counts["waits"], counts["uploaded"]) == (2, 1, 2 * clouds.nbytes)


def test_a_large_k_waits_only_at_the_end(card):
    search = {"queries": untouched(384), "corpus": stored((10**6, 384)), "k": 20_000}
    card.of("knn", **search)
    counts = card.of("knn", **search)
    assert (counts["launches"], counts["waits"]) == (14, len(["overflows", "answer"]))


@pytest.mark.parametrize(("features", "launches", "products"), [(128, 2, 0), (256, 8, 2)])
def test_euclidean_distances_take_few_launches(card, features, launches, products):
    x, y = untouched((2, 8192, features))
    assert (card.of("cdist", x=x, y=y)["launches"], len(card.products)) == (launches, products)


@pytest.mark.parametrize("shape", [(64,), (5, 64)])
def test_operands_on_the_device_stay_there(card, shape):
    def on_device(shape):
        return DevicePart(DeviceArray(untouched(shape)), card)

    counts = card.of("knn", queries=on_device(shape), corpus=on_device((10**6, 64)), k=10)
    assert (counts["waits"], counts["uploaded"]) == (1, 0)


def test_one_tensor_as_two_operands_is_uploaded_once(card):
    z = HostPart(untouched((500, 64)))
    assert card.of("cdist", x=z, y=z)["uploaded"] == z.nbytes


@pytest.mark.parametrize("batch", [(), (3,)])
def test_matmul_copies_no_transposed_operand(card, batch):
    x, y = untouched((*batch, 50, 20)), untouched((*batch, 30, 50))
    card.of("matmul", x=x, y=y, transpose_x=True, transpose_y=True)
    ((left, right),) = card.products
    assert (left.data.ptr, right.data.ptr) == (x.ctypes.data, y.ctypes.data)


@pytest.mark.slow
def test_the_calls_of_check_reach_every_variant_of_every_kernel(card):
    class Running(EmulatedBackend):
        def launch(self, variant, *arguments):
            card.launched.add(variant)
            super().launch(variant, *arguments)

    for op, fields in (*registry.examples(), *sized_calls.calls()):
        if op == "hsigmoid_topk" or "groups" in fields:  # What a kernel finds decides the next.
            call_engine(Running(reverse=False), op, fields)
        else:
            with contextlib.suppress(InvalidArgumentError):  # For values that no kernel wrote.
                card.of(op, **fields)
    assert [each.expression for each in cuda_kernels.variants() if each not in card.launched] == []
