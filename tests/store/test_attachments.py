"""Which rows an attachment is asked to derive, and when it is dropped."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import psutil
import pytest

from tensorwire_server.core.attachments import Growing, lengthened, mapped
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.cancellation import CallCancelledError
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import HostPart, Location
from tensorwire_server.core.spec import Spec
from tensorwire_server.store import attachments as module
from tensorwire_server.store.attachments import Attachments
from tests.support.in_process import gate_asking, running

BACKEND = Backend("numpy", 1)


class Doubled:
    def __init__(self, capacity):
        self.values, self.derived = np.zeros(capacity), 0

    def fill(self, ctx, part, rows):
        ctx.check()
        self.values[rows] = 2 * part.read(rows)
        self.derived += len(part.read(rows))


@dataclass(frozen=True)
class Doubling:
    def nbytes(self, spec, capacity):
        return 8 * capacity

    def allocate(self, ctx, part, capacity):
        return Doubled(capacity)


class DoubledInPlace(Doubled, Growing):
    willing = True

    def grow(self, ctx, part, capacity):
        self.values = lengthened(ctx, self.values, capacity)
        return self.willing


class DoublingInPlace(Doubling):
    def allocate(self, ctx, part, capacity):
        return DoubledInPlace(capacity)


def use_some(attachments, tensor, most, cancelled=lambda: False):
    """Gives the attachment, and how many rows it has ready."""
    ctx = Context(BACKEND, 1, gate=gate_asking(cancelled))
    with running(ctx):
        some = attachments.get_some(ctx, DoublingInPlace(), HostPart(tensor), most)
    if some is not None:
        np.testing.assert_array_equal(some[0].values[: some[1]], 2 * tensor[: some[1]])
    return some


def use(attachments, tensor, cancelled=lambda: False):
    ctx = Context(BACKEND, 1, gate=gate_asking(cancelled))
    with running(ctx):
        doubled = attachments.get(ctx, Doubling(), HostPart(tensor))
    if doubled is not None:
        np.testing.assert_array_equal(doubled.values[: len(tensor)], 2 * tensor)
    return doubled


def test_appends_cost_their_own_rows_amortised(rng):
    budget, tensor = Budget(1 << 20), rng.random(1000)
    attachments = Attachments(budget)
    made = {use(attachments, tensor[:rows]) for rows in range(1001)}
    assert sum(doubled.derived for doubled in made) <= 4 * 1000
    assert 8000 <= budget.used <= 12_008
    assert use(attachments, tensor[:10]) in made  # A call that began before the appends.


def test_one_that_grows_derives_each_row_once(rng):
    budget, tensor = Budget(1 << 20), rng.random(1000)
    attachments = Attachments(budget)
    (made,) = {use_some(attachments, tensor[:rows], 1)[0] for rows in range(1001)}
    assert made.derived == 1000
    assert 8000 <= budget.used == made.values.nbytes <= 9000


def test_one_that_will_not_grow_or_has_no_room_to_is_dropped(rng):
    budget, tensor = Budget(1000), rng.random(126)
    attachments = Attachments(budget)
    first, _ = use_some(attachments, tensor[:50], 200)
    first.willing = False
    second, ready = use_some(attachments, tensor[:51], 200)
    assert (second is first, ready, budget.used) == (False, 51, second.values.nbytes)
    assert use_some(attachments, tensor[:125], 200) == (second, 125)
    assert (use_some(attachments, tensor, 200), budget.used) == (None, 0)


def test_a_call_derives_no_more_than_it_offers_to(rng):
    attachments, tensor = Attachments(Budget(1 << 20)), rng.random(100)
    assert [use_some(attachments, tensor[:90], 40)[1] for _ in range(4)] == [40, 80, 90, 90]
    changed = np.array([5, 6, 30, 70, 71, 95])
    tensor[changed] += 1
    attachments.mark_stale(changed)
    assert [use_some(attachments, tensor, 2)[1] for _ in range(4)] == [30, 71, 91, 93]
    assert use_some(attachments, tensor, 50)[0].derived == 100 + 5


def test_a_call_goes_on_with_what_is_ready_while_another_fills(rng):
    attachments, tensor = Attachments(Budget(1 << 20)), rng.random(100)
    use_some(attachments, tensor, 30)
    filling, resume = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        stalls = attachments, tensor, 100, lambda: filling.set() or not resume.wait(30)
        first = pool.submit(use_some, *stalls)
        assert filling.wait(30)
        assert use_some(attachments, tensor, 69)[1] == 30
        with pytest.raises(CallCancelledError):  # So few rows are worth waiting for.
            use_some(attachments, tensor, 70, lambda: True)
        resume.set()
    assert first.result()[1] == 100


def test_a_mapped_array_is_lengthened_where_it_is_until_its_reserve_ends():
    ctx, array = Context(BACKEND, 1), mapped(Spec((1 << 10, 1 << 10), np.dtype(np.uint8)))
    array.fill(7)
    assert np.shares_memory(array, lengthened(ctx, array, 64 << 10))
    moved = lengthened(ctx, array, 65 << 10)
    assert (len(moved), np.shares_memory(array, moved)) == (65 << 10, False)
    np.testing.assert_array_equal(moved[: len(array)], array)
    assert lengthened(Context(BACKEND, 1, claims=[Claim(Budget(1000))]), array, 65 << 10) is None


def test_an_update_refreshes_only_its_rows(rng):
    attachments, tensor = Attachments(Budget(1 << 20)), rng.random(100)
    use(attachments, tensor[:80])
    doubled = use(attachments, tensor[:90])
    for rows in ([3, 89], [3, 95]):
        tensor[rows] = rng.random(2)
        attachments.mark_stale(np.array(rows))
    with pytest.raises(CallCancelledError):
        use(attachments, tensor, lambda: True)
    assert use(attachments, tensor).derived == 90 + 2 + 10
    assert use(attachments, tensor) is doubled


def test_cancelled_calls_keep_what_they_filled(rng, monkeypatch):
    monkeypatch.setattr(module, "FILL_STEP_BYTES", 80)
    attachments, tensor = Attachments(Budget(1 << 20)), rng.random(35)
    for _ in range(3):
        with pytest.raises(CallCancelledError):
            use(attachments, tensor, iter([False, True]).__next__)
    assert use(attachments, tensor, iter([False, True]).__next__).derived == 35


def test_a_call_can_give_up_waiting_for_another(rng):
    attachments, tensor = Attachments(Budget(1 << 20)), rng.random(9)
    filling, resume = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(use, attachments, tensor, lambda: filling.set() or not resume.wait(30))
        assert filling.wait(30)
        with pytest.raises(CallCancelledError):
            use(attachments, tensor, lambda: True)
        resume.set()
    assert first.result().derived == 9


def test_only_an_idle_attachment_gives_way(rng):
    budget, tensor = Budget(1000), rng.random(100)
    attachments, call = Attachments(budget), Claim(budget)
    ctx = Context(BACKEND, 1)
    with running(ctx):
        first = attachments.get(ctx, Doubling(), HostPart(tensor))
        assert not call.try_resize(500)
    assert call.try_resize(500)
    assert use(attachments, tensor) is None
    call.release()
    assert use(attachments, tensor) not in (None, first)


def test_a_closed_attachment_is_counted_until_its_call_ends(rng):
    budget, tensor = Budget(1000), rng.random(100)
    attachments, ctx = Attachments(budget), Context(BACKEND, 1)
    with running(ctx):
        attachments.get(ctx, Doubling(), HostPart(tensor))
        attachments.close()
        assert budget.used == 800
    assert use(attachments, tensor) is None
    assert budget.used == 0


def test_an_outgrown_attachment_takes_the_room_that_there_is(rng):
    attachments, tensor = Attachments(Budget(1000)), rng.random(110)
    use(attachments, tensor[:100])
    assert use(attachments, tensor[:101]) is use(attachments, tensor) is not None


def test_a_call_that_can_wait_spares_what_came_from_a_file(rng):
    budget, file = Budget(1000), HostPart(rng.random(100))
    file.location, ctx, other = Location.FILE, Context(BACKEND, 1), Claim(budget)
    with running(ctx):
        Attachments(budget).get(ctx, Doubling(), file)
    other.resize(150)
    assert not budget.make_room(200, can_wait=True)
    assert budget.make_room(201, can_wait=True)
    assert (budget.used, budget.costly) == (150, set())


def test_mapped_memory_goes_back_to_the_system():
    arrays = [mapped(Spec((2 << 20,), np.dtype(np.uint8))) for _ in range(16)]
    for number in range(16):
        arrays[number].fill(1)
    before = psutil.Process().memory_info().rss
    del arrays[::2]
    assert before - psutil.Process().memory_info().rss > 14 << 20
