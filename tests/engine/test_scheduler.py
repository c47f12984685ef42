"""Who gets the cores. The rule is tested on a made-up clock, and the rest on real threads."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from tensorwire.call import Call
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Budget
from tensorwire_server.core.cancellation import CallCancelledError, Cancellation
from tensorwire_server.core.gate import Gate
from tensorwire_server.core.parts import HostPart
from tensorwire_server.engine import scheduler
from tensorwire_server.engine.engine import Engine
from tensorwire_server.engine.scheduler import deal
from tensorwire_server.ops.plan import Plan
from tensorwire_server.ops.registry import internal
from tensorwire_server.store.attachments import Attachments
from tests.support.servers import eventually as until
from tests.support.service import PATIENCE

NOW = 1000.0


def has_run(seconds, cores=2, absent=0.0, jobs=1):
    gate = Gate(Cancellation())
    gate.tiles, gate.passed, gate.calls = [None] * cores, NOW - absent, gate.calls * jobs
    gate.ran, gate.counted = seconds, NOW
    return gate


def running(*gates, now=NOW, oldest_first=False):
    deal(gates, 2, now, oldest_first)
    return [number for number, gate in enumerate(gates) if gate.is_open]


def test_the_cores_go_to_those_that_have_run_the_least():
    assert running(has_run(60), has_run(5), has_run(0.3)) == [2]
    assert running(has_run(60), has_run(5), has_run(0.3, cores=1)) == [1, 2]
    assert running(has_run(60, cores=1), has_run(5, cores=1)) == [0, 1]


def test_among_equals_the_first_to_come_goes_on():
    assert running(has_run(1.1), has_run(1.0)) == [0]


def test_new_passes_never_pause():
    assert running(has_run(60), has_run(0), has_run(0), oldest_first=True) == [0, 1, 2]


def test_time_counts_only_while_a_pass_may_run():
    old, young = has_run(5), has_run(0.3)
    assert running(old, young) == [1]
    old.passed = young.passed = NOW + 20
    assert running(old, young, now=NOW + 20) == [0]
    assert (old.ran, young.ran) == pytest.approx((5, 20.3))


def test_a_shared_pass_counts_as_the_short_calls_that_it_holds():
    assert running(has_run(0.1), has_run(0.3, jobs=16)) == [1]


def test_no_core_is_kept_for_a_pass_that_is_absent_or_exempt():
    assert running(has_run(60), has_run(5), has_run(0.3, absent=0.2)) == [1, 2]
    waiting = has_run(0.3)
    with waiting.exempt():
        assert running(has_run(60), waiting) == [0, 1]


@pytest.fixture
def patient(monkeypatch):
    """Passes then stay paused for as long as a test needs, however slow the machine is."""
    monkeypatch.setattr(scheduler, "OLDEST_EVERY", 10**9)
    monkeypatch.setattr(scheduler, "ABSENT_SECONDS", PATIENCE)


class Endless:
    """Keeps both of a call's threads in tiles, and counts their checks."""

    def __init__(self):
        self.checks = 0
        self.end = threading.Event()
        self.gate = None

    def __call__(self, ctx):
        def tile(_):
            while not self.end.wait(0.001):
                ctx.check()
                self.checks += 1

        ctx.threads, self.gate = 2, ctx.gate
        ctx.parallel(2, 1, tile)
        return {}

    def is_paused(self):
        """With each of its threads standing at the gate."""
        reopened = self.gate and self.gate._reopened
        return reopened is not None and len(reopened._cond._waiters) == 2


@internal
def run_function(function):
    return Plan({}, lambda ctx: function.value(ctx)(ctx) or {})


class Scene:
    def __init__(self, backend=None):
        self.engine = Engine(backend or Backend("numpy", 2))
        self._threads = ThreadPoolExecutor(8)
        self._calls = {}

    def start(self, run):
        call, cancellation = Call.of("run_function", {"function": run}), Cancellation()
        self._calls[started := self._threads.submit(self.engine.run, call, cancellation)] = (
            cancellation
        )
        return started

    def cancel(self, call):
        self._calls[call].cancel()
        wait([call], PATIENCE)

    def long_call(self, run):
        """One that looks as if it had run for hours."""
        call = self.start(run)
        (gate,) = until(lambda: list(self.engine._resources.scheduler.gates))
        gate.ran += 10_000
        return call

    def play(self, script):
        try:
            script(self)
        finally:
            for call in self._calls:
                self.cancel(call)
            self._threads.shutdown()
            self.engine.close()


def test_a_long_call_pauses_on_all_its_threads_and_resumes(patient):
    def script(scene):
        long, short = Endless(), Endless()
        scene.long_call(long)
        until(lambda: long.gate and long.gate.cores == 2)
        call = scene.start(short)
        until(long.is_paused)
        before, target = long.checks, short.checks + 50
        until(lambda: short.checks > target)
        assert long.checks == before
        assert short.gate.cores == 2  # The paused call has not kept the only kernel thread.
        short.end.set()
        call.result()
        until(lambda: long.checks > before)

    Scene().play(script)


def test_a_paused_call_can_be_cancelled(patient):
    def script(scene):
        long, short = Endless(), Endless()
        calls = scene.long_call(long), scene.start(short)
        until(long.is_paused)
        scene.cancel(calls[0])
        assert isinstance(calls[0].exception(), CallCancelledError)
        assert not long.gate.tiles
        assert not calls[1].done()

    Scene().play(script)


def test_a_long_call_goes_on_while_shorter_ones_fill_the_cores(monkeypatch):
    monkeypatch.setattr(scheduler, "ABSENT_SECONDS", PATIENCE)

    def script(scene):
        long = Endless()
        scene.long_call(long)
        scene.start(Endless())
        for _ in range(3):
            until(long.is_paused)
            until(lambda before=long.checks: long.checks > before)

    Scene().play(script)


def test_a_call_does_not_pause_while_it_builds_what_others_wait_for(patient):
    class Recipe:
        def nbytes(self, spec, capacity):
            return 0

        def allocate(self, ctx, tensor, capacity):
            while ctx.gate.is_open:
                time.sleep(0.001)
                ctx.check()
            ctx.check()
            return self

        def fill(self, ctx, tensor, rows):
            ctx.check()

    attachments, recipe, built = Attachments(Budget(1000)), Recipe(), []

    def search(ctx):
        built.append(attachments.get(ctx, recipe, HostPart(np.zeros((4, 2)))))

    def script(scene):
        scene.long_call(search)
        scene.start(Endless())
        until(lambda: built == [recipe])

    Scene().play(script)


def test_a_gpu_has_few_calls_at_once_and_one_that_waits_can_be_cancelled(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_GPU_CALLS", 3)
    backend, release, started = Backend("numpy", 2), threading.Event(), []
    backend.device_memory = 1

    def run(ctx):
        started.append(threading.get_ident())
        release.wait(PATIENCE)

    def script(scene):
        calls = [scene.start(run) for _ in range(3)]
        until(lambda: len(started) == 3)
        calls += [scene.start(run) for _ in range(3)]
        until(lambda: len(scene.engine._resources.scheduler.gates) == 6)
        scene.cancel(calls[5])
        at_once = len(started)
        release.set()
        for call in calls[:5]:
            call.result()
        assert (len(started), at_once) == (5, 3)

    Scene(backend).play(script)
