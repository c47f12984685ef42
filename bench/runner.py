"""Runs one workload: checks every contender's result, then times them in turns."""

import enum
import math
import statistics
import time
import traceback
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from bench import contenders
from bench.blas import FallbackError
from bench.data import NotPreparedError
from bench.process import REPLY_LIMIT, FailedError, Forked, MissingError
from bench.rows import Figures, Row
from bench.workload import Data

# Short turns, taken in rotation, spread any drift of the machine evenly over the contenders.
ROUNDS = 5
TURN_SECONDS = 0.06
# A contender stops taking turns once they add up to this. Long calls vary less than short ones.
ENOUGH_SECONDS = 1.2
# So does a peer this many times slower than the fastest, since it cannot set the ratio.
OUT_OF_THE_RACE = 2.0
GROWTH = 10
ONCE_LIMIT_SECONDS = 1200


class Own(enum.Enum):
    """Our own contenders, by their fields of a `Row`. Peers go by their names."""

    OURS = "ours"
    BASELINE = "baseline"


def run(workload, *, rounds=ROUNDS, extras=True, checkout=None):
    """The workload's row. Without ``extras``, its growth is not timed.

    A `Checkout` that has the same row takes turns as its baseline.
    """
    row = Row()
    try:
        with ExitStack() as stack:
            d, running = Data(**workload.data(1)), {}
            if checkout and workload.name in checkout.keys and not workload.once:
                running[Own.BASELINE] = stack.enter_context(checkout.contender(workload.name))
            builds = {Own.OURS: partial(contenders.ours, workload, d, workload.on)}
            builds |= {name: partial(contenders.peer, workload, d, name) for name in workload.peers}
            for key, build in builds.items():
                limit = ONCE_LIMIT_SECONDS if workload.once else REPLY_LIMIT
                running[key] = stack.enter_context(Forked(build, limit))
                if workload.once:
                    with _dropped_if_it_fails(key, running, row):
                        running[key].wait()
            _race(workload, d, running, 1 if workload.once else rounds, row)
        if workload.target_counts:
            with Forked(partial(contenders.counted, workload, d)) as counter:
                row.counts = counter.call("counts")
        if workload.grows and extras:
            d, grown = Data(**workload.data(GROWTH)), Row()
            with Forked(partial(contenders.ours, workload, d, workload.on)) as ours:
                _race(workload, d, {Own.OURS: ours}, min(rounds, 3), grown)
            row.grown = grown.ours
    except NotPreparedError:
        raise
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
    running = dict(running)
    for key, contender in list(running.items()):
        with _dropped_if_it_fails(key, running, row):
            contender.wait()
    # The other checkout samples its result in its own way, and its own tests vouch for it.
    checks = {Own.BASELINE: (0.0, "")}
    for key in [key for key in running if key is not Own.BASELINE]:
        with _dropped_if_it_fails(key, running, row):
            sample, note, libraries = running[key].call("settle")
            checks[key] = worst_error(workload.error, sample, expected), note
            row.blas |= libraries
    if not (error := checks[Own.OURS][0]) <= workload.tolerance:
        raise FailedError(
            f"wrong result: the error is {error:.3g}, and the tolerance {workload.tolerance:.3g}"
        )
    for key, turns in _take_turns(running, workload.against, rounds, row).items():
        error, note = checks[key]
        figures = Figures(_median(turns), error, None, note, [*map(statistics.median, turns)])
        if isinstance(key, Own):
            setattr(row, key.value, figures)
        else:
            row.peers[key] = figures
    if row.ours.seconds < ENOUGH_SECONDS or workload.once:
        row.ours.peak = running[Own.OURS].call("peak")


@contextmanager
def _dropped_if_it_fails(key, running, row):
    """A row can do without a peer or its baseline, and says why it does."""
    try:
        yield
    except Exception as error:
        if key is Own.OURS or isinstance(error, FallbackError):
            raise
        why = "not installed" if isinstance(error, MissingError) else f"failed: {last_line(error)}"
        row.absent[getattr(key, "value", key)] = why
        del running[key]


def _take_turns(running, against, rounds, row):
    """For each contender, the times of the calls in each of its turns."""
    turns, spent = {key: [] for key in running}, dict.fromkeys(running, 0.0)
    racing = list(running)
    for _ in range(rounds):
        for key in racing:
            start = time.monotonic()
            with _dropped_if_it_fails(key, turns, row):
                turns[key].append(running[key].call("times", TURN_SECONDS))
            spent[key] += time.monotonic() - start
        peers = {key: _median(taken) for key, taken in turns.items() if not isinstance(key, Own)}
        limit = OUT_OF_THE_RACE * min(peers.values(), default=0)
        beaten = {key for key, seconds in peers.items() if seconds > limit and key != against}
        racing = [
            key
            for key in racing
            if key in turns and key not in beaten and spent[key] < ENOUGH_SECONDS
        ]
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
    return (str(error).strip() or repr(error)).splitlines()[-1]
