"""Runs one workload: checks every contender's result, then times them in turns."""

import math
import statistics
from contextlib import ExitStack
from functools import partial

import numpy as np

from tests.benchmarks import contenders
from tests.benchmarks.process import FailedError, Forked, MissingError
from tests.benchmarks.rows import Figures, Row
from tests.benchmarks.workload import Data

# Short turns, taken in rotation, spread any drift of the machine evenly over the contenders.
ROUNDS = 5
TURN_SECONDS = 0.06
# A peer this many times slower than the fastest cannot set the ratio, and stops taking turns.
OUT_OF_THE_RACE = 2.0
GROWTH = 10

# The keys of our own contenders, which no peer's name can equal.
OURS, REMOTE = 0, 1


def run(workload, *, rounds=ROUNDS, extras=True):
    """The workload's row. Without ``extras``, neither its remote call nor its growth is timed."""
    row = Row()
    try:
        places = {OURS: workload.on} | ({REMOTE: "server"} if workload.remote and extras else {})
        row.peers = _race(workload, 1, places, workload.peers, rounds, row.absent)
        row.ours, row.remote = row.peers.pop(OURS), row.peers.pop(REMOTE, None)
        if workload.grows and extras:
            row.grown = _race(workload, GROWTH, {OURS: workload.on}, (), min(rounds, 3), {})[OURS]
    except FailedError as error:
        row.failure = str(error)
    except MissingError as error:
        row.failure = f"needs the package {error}"
    return row


def _race(workload, scale, places, peers, rounds, absent):
    try:
        d = Data(**workload.data(scale))
    except ModuleNotFoundError as error:
        raise MissingError(error.name) from None
    builds = {key: partial(contenders.ours, workload, d, on) for key, on in places.items()}
    builds |= {name: partial(contenders.peer, workload, d, name) for name in peers}
    with ExitStack() as stack:
        running = {key: stack.enter_context(Forked(build)) for key, build in builds.items()}
        with np.errstate(all="ignore"):
            expected = contenders.as_tuple(workload.reference(d))
        errors = {}
        for key, contender in running.items():
            try:
                errors[key] = worst_error(workload.error, contender.call("sample"), expected)
            except (MissingError, FailedError) as error:
                if key in places:
                    raise
                missing = isinstance(error, MissingError)
                absent[key] = "not installed" if missing else f"failed: {last_line(error)}"
            if key in places and not errors[key] <= workload.tolerance:
                raise FailedError(
                    f"wrong result: the error is {errors[key]:.3g}, "
                    f"and the tolerance {workload.tolerance:.3g}"
                )
        seconds = _take_turns({key: running[key] for key in errors}, workload.against, rounds)
        figures = {key: Figures(seconds[key], errors[key]) for key in errors}
        figures[OURS].peak = running[OURS].call("peak")
    return figures


def _take_turns(running, against, rounds):
    times = {key: [] for key in running}
    for _ in range(rounds):
        for key, contender in running.items():
            times[key] += contender.call("times", TURN_SECONDS)
        medians = {key: statistics.median(taken) for key, taken in times.items()}
        peers = medians.keys() - {OURS, REMOTE}
        limit = OUT_OF_THE_RACE * min((medians[key] for key in peers), default=0)
        beaten = {key for key in peers - {against} if medians[key] > limit}
        running = {key: contender for key, contender in running.items() if key not in beaten}
    return medians


def worst_error(measure, got, expected):
    """The largest error over the arrays. It is infinite for a NaN or a wrong or empty shape."""
    expected = [np.asarray(array, np.float64) for array in expected]
    shapes = [array.shape for array in expected]
    if [array.shape for array in got] != shapes or not all(map(math.prod, shapes)):
        return math.inf
    with np.errstate(all="ignore"):
        worst = np.max(
            [measure(*map(np.atleast_1d, pair)) for pair in zip(got, expected, strict=True)]
        )
    return math.inf if np.isnan(worst) else float(worst)


def last_line(error):
    return str(error).splitlines()[-1]
