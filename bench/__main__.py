"""Times each workload beside its peers, checks the results, and can write docs/performance.md."""

import argparse
import math
import os
import re
import statistics
import sys
import time
from contextlib import closing, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path

from bench import blas, cells, contenders, floors, runner
from bench.checkout import Checkout, package_of
from bench.data import NotPreparedError
from bench.rows import Results
from bench.workload import discover

ROOT = Path(__file__).parents[1]


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    pattern = {"metavar": "PATTERN", "type": partial(re.compile, flags=re.IGNORECASE)}
    parser.add_argument(
        "-k",
        **pattern,
        help="run only the rows whose name, section or module matches this regular expression, "
        "and keep the saved results of the others",
    )
    parser.add_argument("--skip", **pattern, help="leave out the rows that match")
    parser.add_argument(
        "--resume", action="store_true", help="run only the rows that failed or have no result yet"
    )
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="start no row after this long"
    )
    parser.add_argument("--list", action="store_true", help="name the rows and run nothing")
    parser.add_argument(
        "--check", action="store_true", help="compile and check results, and save no times"
    )
    parser.add_argument(
        "--rounds", type=int, default=runner.ROUNDS, help="the turns that each contender takes"
    )
    parser.add_argument("--no-extras", action="store_true", help="leave out ten times the size")
    parser.add_argument(
        "--against",
        metavar="CHECKOUT",
        type=Path,
        help="also time the rows that another checkout has, in turns with ours, and compare",
    )
    parser.add_argument(
        "--write-docs", action="store_true", help="write the page, the chart and its caption"
    )
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "bench.json")
    options = parser.parse_args(arguments)
    if options.against and not package_of(options.against):
        parser.error(f"--against: {options.against} has no benchmark")
    return options


def main(arguments=None):
    options = parse(arguments)
    declared = discover()
    results = Results.load(options.results) if options.k or options.resume else Results()
    if results.rates and results.rates["device"] != floors.device():
        sys.exit(f"{options.results} is from another machine; delete it, or run every row")

    def matches(pattern, module, workload):
        return any(map(pattern.search, (workload.name, workload.section, module)))

    chosen = [
        workload
        for name, (module, workload) in declared.items()
        if not options.k or matches(options.k, module, workload)
        if not (options.skip and matches(options.skip, module, workload))
        if not (options.resume and name in results.rows and not results.rows[name].failure)
    ]
    if options.list:
        print("\n".join(workload.name for workload in chosen))
        return 0
    if not (chosen or options.write_docs or options.resume):
        sys.exit("no workload matches; --list names them")

    rows = _run(chosen, results, options) if chosen and options.minutes else {}
    workloads = [workload for _, workload in declared.values()]
    print(_targets(workloads, results.rows | rows))
    if options.against:
        print(_comparison(results.rows | rows, options.against))
    if left := len(chosen) - len(rows):
        print(f"\n{left} of the chosen rows were not measured; --resume runs them.")
    if failed := [name for name, row in rows.items() if row.failure]:
        print(f"\nFailed: {'; '.join(failed)}")
    if options.write_docs:
        from bench import page

        if all(row.failure for row in results.rows.values()):
            sys.exit("no row has a result, so the page is not written")
        page.write(workloads, results, ROOT)
    return 1 if failed else 0


def _run(chosen, results, options):
    start = time.monotonic()
    try:
        blas.loaded()  # Every contender inherits NumPy's.
    except blas.FallbackError as error:
        sys.exit(str(error))
    rates = floors.measure()
    rates = rates.best(floors.Rates(**results.rates)) if results.rates else rates
    results.rates = asdict(rates)
    print(rates)

    rows, rounds = {}, 1 if options.check else options.rounds
    with closing(Checkout(options.against)) if options.against else nullcontext() as checkout:
        contenders.preload()
        for number, workload in enumerate(chosen, 1):
            if (elapsed := time.monotonic() - start) > 60 * options.minutes:
                break
            print(f"\n[{number}/{len(chosen)}, {elapsed:.0f} s] {workload.name}", flush=True)
            try:
                row = runner.run(
                    workload, rounds=rounds, extras=not options.no_extras, checkout=checkout
                )
            except NotPreparedError as error:
                print(f"  not measured: {error}")
                continue
            row.floor = rates.floor(workload)
            rows[workload.name] = row
            print(_describe(workload, row), flush=True)
            if not options.check:
                results.rows[workload.name] = row
                results.save(options.results)
    return rows


def _describe(workload, row):
    if row.failure:
        return f"  FAILED: {row.failure}"
    shown = cells.of(workload, row) | {"target": cells.target(workload, row)}
    if row.grown:
        growth = cells.times(row.grown.seconds / row.ours.seconds)
        shown["at ten times the size"] = f"{growth} the time, {cells.memory(row.grown.peak)}"
    if row.baseline:
        shown["against the checkout"] = cells.times(row.gain())
    elif "baseline" in row.absent:
        shown["the checkout"] = row.absent["baseline"]
    parts = [f"{heading}: {text}" for heading, text in shown.items() if text != cells.NONE]
    return "\n".join("  " + " | ".join(parts[at : at + 4]) for at in range(0, len(parts), 4))


def _targets(workloads, rows):
    """How many rows meet their targets, and those that do not."""
    ran = [(w, rows[w.name]) for w in workloads if w.name in rows and not rows[w.name].failure]
    judged = [(w, row) for w, row in ran if row.met(w) is not None]
    missed = [
        f"{cells.times(row.ratio(w)):>7} {w.name}: {cells.target(w, row)}"
        for w, row in judged
        if not row.met(w)
    ]
    count = f"\n{len(judged) - len(missed)} of {len(judged)} rows meet their targets."
    return "\n".join([count, *missed, *cells.growths(workloads, rows)])


def _comparison(rows, folder):
    """Every row that has a baseline, the one that lost the most first."""
    compared = {name: row for name, row in rows.items() if row.baseline and not row.failure}
    lines = [f"\nOur speed as a multiple of that of {folder}:"]
    for name, row in sorted(compared.items(), key=lambda item: item[1].gain()):
        before, now = (cells.duration(own.seconds) for own in (row.baseline, row.ours))
        mark = "SLOWER" if row.regressed() else ""
        lines.append(f"{cells.times(row.gain()):>7} {mark:6} {name}: {before}, now {now}")
    if compared:
        mean = statistics.geometric_mean(row.gain() for row in compared.values())
        slower = sum(row.regressed() for row in compared.values())
        lines.append(
            f"Geometric mean {cells.times(mean)}; "
            f"{slower} of {len(compared)} rows are slower beyond noise."
        )
    if absent := [name for name, row in rows.items() if "baseline" in row.absent]:
        lines.append(f"Failed in that checkout: {'; '.join(absent)}")
    return "\n".join(lines)


if __name__ == "__main__":
    # Or every process that a row starts would compile its modules anew, which no user's does.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    sys.exit(main())
