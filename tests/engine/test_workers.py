"""Who gets the cores. The rule is tested on a made-up clock, and the rest on real threads."""

import asyncio
import threading
import time

import numpy as np
import pytest

from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Budget
from tensorwire_server.core.gate import Gate
from tensorwire_server.core.parts import HostPart
from tensorwire_server.engine import workers
from tensorwire_server.engine.exchange import Timing
from tensorwire_server.engine.workers import Job, Pass, Workers, deal
from tensorwire_server.store.attachments import Attachments
from tests.support.service import PATIENCE

NOW = 1000.0


def job(run=None):
    return Job("op", run, (), Timing())


def has_run(seconds, cores=2, absent=0.0, jobs=1):
    gate = Gate()
    gate.tiles, gate.passed = [None] * cores, NOW - absent
    return Pass([job() for _ in range(jobs)], gate, seconds, NOW)


def running(*passes, now=NOW, oldest_first=False):
    deal(passes, 2, now, oldest_first)
    return [number for number, each in enumerate(passes) if each.gate.open.is_set()]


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
    old.gate.passed = young.gate.passed = NOW + 20
    assert running(old, young, now=NOW + 20) == [0]
    assert (old.ran, young.ran) == pytest.approx((5, 20.3))


def test_a_shared_pass_counts_as_the_short_calls_that_it_holds():
    assert running(has_run(0.1), has_run(0.3, jobs=16)) == [1]


def test_no_core_is_kept_for_a_pass_that_is_absent_or_exempt():
    assert running(has_run(60), has_run(5), has_run(0.3, absent=0.2)) == [1, 2]
    waiting = has_run(0.3)
    with waiting.gate.exempt():
        assert running(has_run(60), waiting) == [0, 1]


@pytest.fixture
def patient(monkeypatch):
    """Passes then stay paused for as long as a test needs, however slow the machine is."""
    monkeypatch.setattr(workers, "OLDEST_EVERY", 10**9)
    monkeypatch.setattr(workers, "ABSENT_SECONDS", PATIENCE)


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

        ctx.threads, self.gate = 2, ctx._gate
        ctx.parallel(2, 1, tile)
        return {}

    def is_paused(self):
        """With each of its threads standing at the gate."""
        return self.gate is not None and len(self.gate.open._cond._waiters) == 2


class Scene:
    def __init__(self, backend=None):
        self.workers = Workers(backend or Backend("numpy", 2))
        self._calls = []

    def start(self, run):
        self._calls.append(asyncio.create_task(self.workers.run(job(run))))
        return self._calls[-1]

    def age(self, seconds):
        """Makes the passes so far look that much older."""
        for each in self.workers._passes:
            each.ran += seconds

    async def long_call(self, run):
        call = self.start(run)
        await asyncio.sleep(0)
        self.age(10_000)
        return call

    def play(self, script):
        async def bounded():
            try:
                await asyncio.wait_for(script(self), PATIENCE)
            finally:
                for call in self._calls:
                    call.cancel()
                await asyncio.gather(*self._calls, return_exceptions=True)

        asyncio.run(bounded())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def test_a_long_call_pauses_on_all_its_threads_and_resumes(patient):
    async def script(scene):
        long, short = Endless(), Endless()
        await scene.long_call(long)
        await until(lambda: long.gate and long.gate.cores == 2)
        call = scene.start(short)
        await until(long.is_paused)
        before, target = long.checks, short.checks + 50
        await until(lambda: short.checks > target)
        assert long.checks == before
        assert short.gate.cores == 2  # The paused call has not kept the only kernel thread.
        short.end.set()
        await call
        await until(lambda: long.checks > before)

    Scene().play(script)


def test_a_paused_call_can_be_cancelled(patient):
    async def script(scene):
        long, short = Endless(), Endless()
        calls = await scene.long_call(long), scene.start(short)
        await until(long.is_paused)
        calls[0].cancel()
        await asyncio.wait([calls[0]])
        assert calls[0].cancelled()
        assert not long.gate.tiles
        assert not calls[1].done()

    Scene().play(script)


def test_a_long_call_goes_on_while_shorter_ones_fill_the_cores(monkeypatch):
    monkeypatch.setattr(workers, "ABSENT_SECONDS", PATIENCE)

    async def script(scene):
        long = Endless()
        await scene.long_call(long)
        scene.start(Endless())
        for _ in range(3):
            await until(long.is_paused)
            await until(lambda before=long.checks: long.checks > before)

    Scene().play(script)


def test_a_call_does_not_pause_while_it_builds_what_others_wait_for(patient):
    class Recipe:
        def nbytes(self, spec, capacity):
            return 0

        def allocate(self, ctx, tensor, capacity):
            while ctx._gate.open.is_set():
                time.sleep(0.001)
                ctx.check()
            ctx.check()
            return self

        def fill(self, ctx, tensor, rows):
            ctx.check()

    attachments, recipe, built = Attachments(Budget(1000)), Recipe(), []

    def search(ctx):
        built.append(attachments.get(ctx, recipe, HostPart(np.zeros((4, 2)))))

    async def script(scene):
        await scene.long_call(search)
        scene.start(Endless())
        await until(lambda: built == [recipe])

    Scene().play(script)


def test_a_gpu_has_few_calls_at_once_and_one_that_waits_can_be_cancelled(monkeypatch):
    monkeypatch.setattr(workers, "MAX_GPU_WORKERS", 3)
    backend, release, started = Backend("numpy", 2), threading.Event(), []
    backend.device_memory = 1

    def run(ctx):
        started.append(threading.get_ident())
        release.wait(PATIENCE)

    async def script(scene):
        calls = [scene.start(run) for _ in range(6)]
        await until(lambda: len(started) >= 3)
        calls[5].cancel()
        await asyncio.wait([calls[5]])
        release.set()
        await asyncio.gather(*calls[:5])
        assert (len(started), len(set(started))) == (5, 3)

    Scene(backend).play(script)


async def threads_of(scene, work=lambda ctx: None, small=True):
    """Where a job was begun: "loop" or "worker", for each time."""
    places = []

    def run(ctx):
        places.append("loop" if threading.current_thread() is loop_thread else "worker")
        work(ctx)
        return {}

    loop_thread = threading.current_thread()
    await scene.workers.run(Job("op", run, (), Timing(), small))
    return places


def test_the_loop_runs_a_small_op_that_was_brief(monkeypatch):
    async def script(scene):
        assert [await threads_of(scene) for _ in range(2)] == [["worker"], ["loop"]]
        assert await threads_of(scene, small=False) == ["worker"]

    monkeypatch.setattr(workers, "BRIEF_SECONDS", PATIENCE)
    Scene().play(script)


def test_an_op_that_runs_long_on_the_loop_starts_over_on_a_worker(monkeypatch):
    def long(ctx):
        time.sleep(0.005)
        ctx.check()

    async def script(scene):
        await threads_of(scene)
        monkeypatch.setattr(workers, "BRIEF_SECONDS", 0.001)
        assert await threads_of(scene, long) == ["loop", "worker"]
        assert await threads_of(scene) == ["worker"]

    monkeypatch.setattr(workers, "BRIEF_SECONDS", PATIENCE)
    Scene().play(script)


def test_no_kernel_compiles_on_the_loop(monkeypatch):
    from tensorwire_server.backends.cpu.jit import numba

    async def script(scene):
        await threads_of(scene)
        assert await threads_of(scene, lambda ctx: kernel(1)) == ["loop", "worker"]
        assert await threads_of(scene, lambda ctx: kernel(1)) == ["loop"]

    kernel = numba.njit(lambda x: x + 1)
    monkeypatch.setattr(workers, "BRIEF_SECONDS", PATIENCE)
    Scene().play(script)
