"""The benchmark's own logic. Nothing here asserts on a measured time."""

import dataclasses
import json
import math
import multiprocessing
import os
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from bench import __main__ as command
from bench import blas, cells, chart, contenders, data, floors, indexes, near_pairs, page, runner
from bench.checkout import Checkout
from bench.rows import Figures, Results, Row
from bench.workload import Timed, Workload, absolute, discover, normwise, relative

# The harness forks a process that has no threads, where this one has the other tests' pools.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")

RATES = floors.Rates("a processor", read=20e9, copy=10e9, flops=100e9)
DOUBLING = Workload(
    name="doubling",
    section="Toys",
    on="own",
    data=lambda scale: {"x": data.gaussian(100 * scale)},
    ours=lambda ops, d: d.x * 2,
    reference=lambda d: d.x.astype(np.float64) * 2,
    tolerance=1e-6,
)


def doubling(**changes):
    return dataclasses.replace(DOUBLING, **changes)


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(runner, "TURN_SECONDS", 0)
    monkeypatch.setattr(runner, "ROUNDS", 1)


@pytest.fixture(autouse=True)
def any_blas_kernel(monkeypatch):
    """The toys use no BLAS, and the oldest NumPy's may not know this machine's CPU."""
    monkeypatch.setattr(blas, "fitting_kernels", tuple)


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command on the given workloads."""

    def run(workloads, *arguments):
        monkeypatch.setattr(command, "discover", lambda: {w.name: ("toys", w) for w in workloads})
        return command.main(["--results", str(tmp_path / "results.json"), *arguments])

    monkeypatch.setattr(floors, "measure", lambda: RATES)
    monkeypatch.setattr(floors, "device", lambda: RATES.device)
    monkeypatch.setattr(contenders, "preload", lambda: None)
    monkeypatch.setattr(command, "ROOT", tmp_path)
    monkeypatch.setattr(chart, "draw", lambda *arguments: None)
    return run


@pytest.mark.parametrize(
    ("ours", "why"),
    [
        (lambda ops, d: d.x * 2.001, "wrong result: the error is 0.0005"),
        (lambda ops, d: d.x * np.nan, "wrong result: the error is inf"),
        (lambda ops, d: d.x[None] * 2, "wrong result: the error is inf"),
        (lambda ops, d: 1 / 0, "ZeroDivisionError"),
        (lambda ops, d: os._exit(3), "ended with code 3"),
    ],
)
def test_a_wrong_result_fails_the_run_and_is_left_off_the_page(bench, capsys, tmp_path, ours, why):
    assert bench([doubling(name="bad", ours=ours), doubling(name="good")], "--write-docs") == 1
    assert why in capsys.readouterr().out
    text = (tmp_path / "docs" / "performance.md").read_text(encoding="utf-8")
    assert "Failed, and so not published: bad." in text
    assert "## Toys" in text
    assert "| good |" in text
    assert "| bad |" not in text
    assert not multiprocessing.active_children()


def test_resuming_repeats_only_what_failed(bench, capsys):
    assert bench([doubling(name="first"), doubling(name="second", data=lambda scale: 1 / 0)]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().out
    assert bench([doubling(name=name) for name in ("first", "second", "third")], "--resume") == 0
    printed = capsys.readouterr().out
    assert [name in printed for name in ("first", "second", "third")] == [False, True, True]


def test_a_peer_races_in_its_fastest_form_and_is_checked_in_it():
    def peer(d):
        def slow():
            time.sleep(0.3)
            return d.x * 2

        return Timed({"slow": slow, "quick": lambda: d.x * 3}, note="inexact")

    figures = runner.run(doubling(peers={"peer": peer}), rounds=1).peers["peer"]
    assert (figures.note, round(figures.error, 4)) == ("quick, inexact", 0.5)


def test_before_runs_ahead_of_every_call():
    def before(ops, d):
        d.ready = [d.x * 2]

    assert runner.run(doubling(before=before, ours=lambda ops, d: d.ready.pop())).failure is None


def test_rows_that_are_skipped_or_not_prepared_are_named_as_not_measured(bench, tmp_path):
    def absent(scale):
        raise data.NotPreparedError

    rows = [doubling(name="ran"), doubling(name="costly"), doubling(name="new", data=absent)]
    assert bench(rows, "--skip", "costly", "--write-docs") == 0
    text = (tmp_path / "docs" / "performance.md").read_text(encoding="utf-8")
    assert "| ran |" in text
    assert "Not measured: costly; new." in text


def test_another_machines_results_are_not_resumed(bench, tmp_path):
    Results({"device": "another"}, {"doubling": Row(Figures(1, 0))}).save(tmp_path / "results.json")
    with pytest.raises(SystemExit, match="from another machine"):
        bench([DOUBLING], "--resume", "--write-docs")


def test_an_index_is_built_once_and_a_failed_build_costs_only_its_peer(tmp_path, monkeypatch):
    def build(path):
        with path.open("a") as file:
            file.write("x")
        return {"seconds": 1 / (path.name == "good")}

    monkeypatch.setattr(data, "sentence_embeddings", lambda: None)
    good, bad = (indexes.Index(lambda n=name: tmp_path / n, build) for name in ("good", "bad"))
    for index in (good, bad) * 2:
        index.ensure_built(afresh=True)
    assert [(tmp_path / name).read_text() for name in ("good", "bad")] == ["x", "x"]

    def peer(index):
        return lambda d: Timed(lambda: d.x * 2, seconds=index.record()["seconds"])

    row = runner.run(doubling(peers={"good": peer(good), "bad": peer(bad)}), rounds=1)
    assert row.peers["good"].seconds == 1
    assert "ZeroDivisionError" in row.absent["bad"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cross, 200 × 3", "cross, 200 × 3, served"])
def test_a_real_row_runs(name):
    workload = discover()[name][1]
    row = runner.run(dataclasses.replace(workload, target_counts=(150, 3)), rounds=1)
    assert row.failure is None
    calls, launches = row.counts
    assert calls > launches == 1


def test_no_row_is_published_against_a_blas_that_fell_back(monkeypatch):
    def library(kernel):
        path = "site-packages/faiss_cpu.libs/libopenblas.so"
        kind = {"user_api": "blas", "internal_api": "openblas", "prefix": "libopenblas"}
        return {**kind, "filepath": path, "version": "0.3.15", "architecture": kernel}

    def peer(kernel):
        def set_up(d):
            monkeypatch.setattr("threadpoolctl.threadpool_info", lambda: [library(kernel)])
            return lambda: d.x * 2

        return {"FAISS": set_up}

    monkeypatch.setattr("threadpoolctl.threadpool_info", list)
    monkeypatch.setattr(blas, "fitting_kernels", lambda: ("SkylakeX",))
    row = runner.run(doubling(peers=peer("SkylakeX")), rounds=1)
    assert row.blas["faiss_cpu"] == "OpenBLAS 0.3.15, SkylakeX kernel"
    row = runner.run(doubling(peers=peer("Prescott")), rounds=1)
    assert "faiss_cpu's OpenBLAS runs its Prescott kernel" in row.failure


OTHER_CHECKOUT = {
    "__init__.py": "",
    "workload.py": """
from types import SimpleNamespace
def discover():
    rows = {"doubling": lambda scale: {}, "broken": lambda scale: 1 / 0}
    return {name: ("toys", SimpleNamespace(data=data, on="")) for name, data in rows.items()}
""",
    "contenders.py": """
from types import SimpleNamespace
def ours(*arguments):
    return SimpleNamespace(times=lambda seconds: [123.0])
""",
}


@pytest.mark.parametrize("place", ["bench", "tests/benchmarks"])
def test_another_checkout_runs_its_own_code_for_its_rows(pytestconfig, tmp_path, place):
    own, package = pytestconfig.rootpath / "bench", place.replace("/", ".")
    copied = {name: (own / name).read_text() for name in ("process.py", "blas.py")}
    (tmp_path / place).mkdir(parents=True)
    (tmp_path / place).with_name("__init__.py").touch()
    for name, text in (OTHER_CHECKOUT | copied).items():
        (tmp_path / place / name).write_text(text.replace("from bench", f"from {package}"))
    with closing(Checkout(tmp_path)) as checkout:
        broken, new, shared = (
            runner.run(doubling(name=name), rounds=1, checkout=checkout)
            for name in ("broken", "new", "doubling")
        )
    assert shared.baseline.seconds == 123
    assert (new.failure, new.baseline, broken.failure, broken.baseline) == (None,) * 4
    assert "ZeroDivisionError" in broken.absent["baseline"]


@pytest.mark.parametrize(
    ("turns", "regressed"), [([1.2, 1.3, 1.4], True), ([1.0, 1.3, 1.4], False), ([1.06] * 3, False)]
)
def test_slower_beyond_noise_means_clearly_and_in_every_turn(turns, regressed):
    row = Row(Figures(turns[1], 0, turns=turns), baseline=Figures(1, 0, turns=[0.95, 1, 1.05]))
    assert row.regressed() is regressed


def test_a_result_that_is_wrong_only_at_ten_times_the_size_fails():
    row = runner.run(doubling(ours=lambda ops, d: d.x * (2 if len(d.x) == 100 else 3), grows=True))
    assert "wrong result" in row.failure


def test_peers_may_be_inexact_missing_or_broken_and_are_cleaned_up(tmp_path):
    def tidy(d):
        yield lambda: d.x, lambda result: result * 2
        (tmp_path / "cleaned").touch()

    peers = {
        "tidy": tidy,
        "inexact": lambda d: lambda: d.x * 2.5,
        "missing": lambda d: __import__("a_package_that_does_not_exist"),
        "broken": lambda d: lambda: [][0],
        "breaks later": lambda d: [d.x * 2].pop,
    }
    row = runner.run(doubling(peers=peers), rounds=1)
    assert row.failure is None
    assert {name: round(peer.error, 4) for name, peer in row.peers.items()} == {
        "tidy": 0,
        "inexact": 0.25,
    }
    assert row.absent == {
        "missing": "not installed",
        "broken": "failed: IndexError: list index out of range",
        "breaks later": "failed: IndexError: pop from empty list",
    }
    assert (tmp_path / "cleaned").exists()


def test_a_pattern_replaces_only_its_rows(bench, tmp_path):
    workloads = [doubling(name="first"), doubling(name="second")]
    saved = tmp_path / "results.json"
    old = Row(ours=Figures(123.0, 0.0))
    Results(rows={"first": old, "second": old}).save(saved)
    assert bench(workloads, "-k", "second", "--write-docs") == 0
    rows = json.loads(saved.read_text())["rows"]
    assert {name: row["ours"]["seconds"] == 123 for name, row in rows.items()} == {
        "first": True,
        "second": False,
    }
    text = (tmp_path / "docs" / "performance.md").read_text(encoding="utf-8")
    assert "| first | 123 s |" in text


def test_warm_ups_are_not_timed():
    def ours(ops, d):
        d.calls = getattr(d, "calls", 0) + 1
        return d.x * min(d.calls, 5) * 0.4

    assert runner.run(doubling(ours=ours, warm_ups=5)).failure is None
    assert "wrong result" in runner.run(doubling(ours=ours, warm_ups=4)).failure


def test_a_warm_up_lets_the_background_finish():
    def build(d):
        end = time.thread_time() + 0.3
        while time.thread_time() < end:
            pass
        d.factor = 2

    def ours(ops, d):
        if not hasattr(d, "factor"):
            d.factor = 0
            threading.Thread(target=build, args=(d,)).start()
        return d.x * d.factor

    assert runner.run(doubling(ours=ours, warm_ups=2)).failure is None


def test_the_page_gives_each_row_once_and_no_target(monkeypatch, tmp_path):
    drawn, readme = [], tmp_path / "README.md"
    monkeypatch.setattr(chart, "draw", lambda bars, device, path: drawn.extend(bars))
    readme.write_text("Ours.\n<!-- figures -->\nOld.\n<!-- end of figures -->\n")
    peers = {"Slow": Figures(0.5, 0.0), "Fast": Figures(0.01, 2e-3)}
    rows = {
        "won": Row(Figures(0.002, 1e-7), peers, grown=Figures(0.02, 0)),
        "lost": Row(Figures(0.02, 1e-7), peers),
    }
    workloads = [doubling(name=name, target=2, handicap=f"Why it {name}.") for name in rows]
    rows["own"] = rows["won"]
    workloads.append(doubling(name="own", peers_are_ours=True))
    page.write(workloads, Results(dataclasses.asdict(RATES), rows), tmp_path)
    text = (tmp_path / "docs" / "performance.md").read_text(encoding="utf-8")
    assert "| won | 2 ms | Fast 10 ms | 5.00× | 1e-7 | 2e-3 | Slow 500 ms (0) |" in text
    assert "| lost | 20 ms | Fast 10 ms | 0.50× |" in text
    assert [text.count(f"| {name} |") for name in rows] == [1, 1, 1]
    assert ["Why it lost" in text, "Why it won" in text, "target" in text] == [True, False, False]
    assert drawn == [("won", "Fast", 5), ("lost", "Fast", 0.5)]
    caption = readme.read_text()
    assert "the fastest in 1 of the 2 rows" in caption
    assert ["Ours." in caption, "Old." in caption] == [True, False]


@pytest.mark.parametrize(
    ("goals", "met"),
    [
        ({}, None),
        ({"target": 2}, True),
        ({"target": 2.1}, False),
        ({"target": 8, "against": "slow"}, True),
        ({"target": 1, "against": "missing"}, None),
        ({"target": 2, "target_share": 0.8}, False),
        ({"target_share": 0.5}, True),
        ({"target_seconds": 1}, True),
        ({"target_seconds": 0.9}, False),
    ],
)
def test_targets(goals, met):
    row = Row(Figures(1.0, 0.0), {"fast": Figures(2.0, 0.0), "slow": Figures(8.0, 0.0)}, floor=0.5)
    workload = doubling(peers=dict.fromkeys(["fast", "slow", "missing"]), **goals)
    assert row.met(workload) is met


def test_the_floor_is_the_slower_of_memory_and_arithmetic():
    assert RATES.floor(doubling()) is None
    assert RATES.floor(doubling(reads=50e9, writes=10e9, flops=100e9)) == 3
    assert RATES.floor(doubling(reads=50e9, writes=10e9, flops=400e9)) == 4


def test_a_rerun_on_a_busy_machine_does_not_lower_the_rates():
    busy = floors.Rates("a processor", read=5e9, copy=11e9, flops=30e9)
    assert busy.best(RATES) == floors.Rates("a processor", read=20e9, copy=11e9, flops=100e9)


def test_error_measures():
    got, expected = [np.array([0.0, 1.5, 100.0])], [np.array([0.0, 1.0, 100.0])]
    measures = (absolute, relative, normwise)
    assert [runner.worst_error(measure, got, expected) for measure in measures] == [0.5, 0.5, 0.005]
    assert runner.worst_error(relative, [np.array([1e-30])], [np.array([0.0])]) == math.inf
    assert runner.worst_error(relative, [np.empty(0)], [np.empty(0)]) == math.inf


def test_clusters_are_shared_between_seeds():
    rows, queries = data.clustered(200, 8), data.clustered(5, 8, seed=1)
    nearest = np.linalg.norm(queries[:, None] - rows, axis=-1).min(axis=1)
    assert ((nearest > 0) & (nearest < 0.1)).all()


def test_a_long_call_is_made_once_and_its_growth_is_judged(tmp_path):
    def ours(ops, d):
        with (tmp_path / "calls").open("a") as calls:
            calls.write("x")
        return np.ones(1 << 22)[:100] * d.x * 2

    long = doubling(on="embedded", ours=ours, once=True, target_growth=("short", 100, 10))
    row = runner.run(long)
    assert (row.failure, (tmp_path / "calls").read_text()) == (None, "x")
    assert row.ours.peak > 1 << 24
    for share, verdict in ((5, "met."), (20, "missed.")):
        short = Row(Figures(row.ours.seconds / 50, 0, row.ours.peak // share))
        (sentence,) = cells.growths([long], {long.name: row, "short": short})
        assert sentence.endswith(verdict)


def test_the_checks_of_all_pairs_notice_each_kind_of_wrong_answer():
    # A chain of three rows, and one apart.
    pairs, asked = near_pairs.Pairs(*map(np.array, ([1, 2], [0, 1], [0.5, 0.5]))), np.arange(4)
    answers = [([1], [0.5]), ([1, 2], [0.5, 0.5]), ([1], [0.4]), ([2], [0.5])]
    wrong = [near_pairs.wrong_duplicates((r, r, d), pairs, asked, 4) for r, d in answers]
    assert wrong == [0, 0.25, 0.25, 0.25]
    both = near_pairs.Pairs(*map(np.append, pairs, (pairs.rows, pairs.probes, pairs.distances)))
    core, labels = np.arange(4) == 1, np.array([0, 0, 0, -1])
    answers = [(labels, core), (labels * 0, core), (labels, labels == 0)]
    assert [near_pairs.wrong_clusters(each, both, asked, 3) for each in answers] == [0, 0.25, 0.5]


def test_every_declared_row_can_be_judged():
    for key, (_, workload) in discover().items():
        assert workload.peers or workload.target is None, key
        assert workload.reads or workload.flops or workload.target_share is None, key


@pytest.mark.parametrize(("seconds", "met"), [(5.4, True), (5.6, False)])
def test_a_slowdown_is_judged_against_our_own_call_alone(seconds, met):
    row = Row(Figures(seconds, 0), {"alone": Figures(1, 0)})
    assert row.met(doubling(target_slowdown=(5, 0.5))) is met
