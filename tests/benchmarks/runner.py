"""Runs one workload: checks every contender's result, then times them in turns."""

import enum
import math
import statistics
import time
import traceback
from contextlib import ExitStack
from functools import partial

import numpy as np

from tests.benchmarks import contenders
from tests.benchmarks.blas import FallbackError
from tests.benchmarks.process import FailedError, Forked, MissingError
from tests.benchmarks.rows import Figures, Row
from tests.benchmarks.workload import Data

# Short turns, taken in rotation, spread any drift of the machine evenly over the contenders.
ROUNDS = 5
TURN_SECONDS = 0.06
# A contender stops taking turns once they add up to this. Long calls vary less than short ones.
ENOUGH_SECONDS = 1.2
# So does a peer this many times slower than the fastest, since it cannot set the ratio.
OUT_OF_THE_RACE = 2.0
GROWTH = 10


class Own(enum.Enum):
    """Our own contenders, by their fields of a `Row`. Peers go by their names."""

    OURS = "ours"
    REMOTE = "remote"
    STORED = "stored"
    BASELINE = "baseline"


def run(workload, *, rounds=ROUNDS, extras=True, checkout=None):
    """The workload's row. Without ``extras``, neither its remote calls nor its growth is timed.

    A `Checkout` that has the same row takes turns as its baseline.
    """
    row = Row()
    try:
        with ExitStack() as stack:
            running = {}
            if checkout and workload.name in checkout.keys:
                running[Own.BASELINE] = stack.enter_context(checkout.contender(workload.name))
            d = Data(**workload.data(1))
            builds = {Own.OURS: partial(contenders.ours, workload, d, workload.on)}
            if workload.remote and extras:
                builds[Own.REMOTE] = partial(contenders.ours, workload, d, "server")
                builds[Own.STORED] = partial(contenders.ours_stored, workload, d)
            builds |= {name: partial(contenders.peer, workload, d, name) for name in workload.peers}
            running |= {key: stack.enter_context(Forked(build)) for key, build in builds.items()}
            _race(workload, d, running, rounds, row)
        if workload.grows and extras:
            d, grown = Data(**workload.data(GROWTH)), Row()
            with Forked(partial(contenders.ours, workload, d, workload.on)) as ours:
                _race(workload, d, {Own.OURS: ours}, min(rounds, 3), grown)
            row.grown = grown.ours
    except (FailedError, FallbackError) as error:
        row.failure = str(error)
    except (MissingError, ModuleNotFoundError) as error:
        row.failure = f"needs the package {getattr(error, 'name', error)}"
    except Exception:
        row.failure = traceback.format_exc().strip()
    return row


def _race(workload, d, running, rounds, row):
    """Fills ``row`` with the figures of the contenders, which are being built meanwhile."""
    with np.errstate(all="ignore"):
        expected = contenders.as_tuple(workload.reference(d))
    running = {key: contender for key, contender in running.items() if _built(key, contender, row)}
    # The other checkout samples its result in its own way, and its own tests vouch for it.
    checks = {Own.BASELINE: (0.0, "")}
    for key, contender in running.items():
        if key is not Own.BASELINE:
            sample, note, libraries = contender.call("settle")
            error = worst_error(workload.error, sample, expected)
            if isinstance(key, Own) and not error <= workload.tolerance:
                raise FailedError(
                    f"wrong result: the error is {error:.3g}, "
                    f"and the tolerance {workload.tolerance:.3g}"
                )
            checks[key] = error, note
            row.blas |= libraries
    for key, turns in _take_turns(running, workload.against, rounds).items():
        error, note = checks[key]
        figures = Figures(_median(turns), error, None, note, [*map(statistics.median, turns)])
        if isinstance(key, Own):
            setattr(row, key.value, figures)
        else:
            row.peers[key] = figures
    if row.ours.seconds < ENOUGH_SECONDS:
        row.ours.peak = running[Own.OURS].call("peak")


def _built(key, contender, row):
    """Waits for a contender. A row can do without a peer or its baseline, and says why it does."""
    try:
        contender.wait()
    except (MissingError, FailedError) as error:
        if isinstance(key, Own) and key is not Own.BASELINE:
            raise
        why = "not installed" if isinstance(error, MissingError) else f"failed: {last_line(error)}"
        row.absent[getattr(key, "value", key)] = why
        return False
    return True


def _take_turns(running, against, rounds):
    """For each contender, the times of the calls in each of its turns."""
    turns, spent = {key: [] for key in running}, dict.fromkeys(running, 0.0)
    for _ in range(rounds):
        for key, contender in running.items():
            start = time.monotonic()
            turns[key].append(contender.call("times", TURN_SECONDS))
            spent[key] += time.monotonic() - start
        peers = {key: _median(taken) for key, taken in turns.items() if not isinstance(key, Own)}
        limit = OUT_OF_THE_RACE * min(peers.values(), default=0)
        beaten = {key for key, seconds in peers.items() if seconds > limit and key != against}
        running = {
            key: contender
            for key, contender in running.items()
            if key not in beaten and spent[key] < ENOUGH_SECONDS
        }
    return turns


def _median(turns):
    return statistics.median(seconds for turn in turns for seconds in turn)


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
