"""Times each workload beside its peers, checks the results, and can write docs/performance.md."""

import argparse
import re
import statistics
import sys
import time
from contextlib import closing, nullcontext
from dataclasses import asdict
from pathlib import Path

from tests.benchmarks import blas, cells, floors, runner
from tests.benchmarks.checkout import Checkout
from tests.benchmarks.published import Published
from tests.benchmarks.rows import Results
from tests.benchmarks.workload import discover

ROOT = Path(__file__).parents[2]


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument(
        "-k",
        metavar="PATTERN",
        type=lambda pattern: re.compile(pattern, re.IGNORECASE),
        help="run only the rows whose name, section or module matches this regular expression, "
        "and keep the saved results of the last run for the rest, or else what the page has",
    )
    parser.add_argument(
        "--resume", action="store_true", help="run only the rows that failed or have no result yet"
    )
    parser.add_argument("--list", action="store_true", help="name the rows and run nothing")
    parser.add_argument(
        "--check", action="store_true", help="compile and check results, with one timed turn"
    )
    parser.add_argument(
        "--no-extras", action="store_true", help="leave out remote calls and ten times the size"
    )
    parser.add_argument(
        "--against",
        metavar="CHECKOUT",
        type=Path,
        help="also time the rows that another checkout has, in turns with ours, and compare",
    )
    parser.add_argument("--write-docs", action="store_true", help="write the page and its chart")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "benchmarks.json")
    options = parser.parse_args(arguments)
    if options.against and not (options.against / "tests" / "benchmarks").is_dir():
        parser.error(f"--against: {options.against} has no tests/benchmarks")
    return options


def main(arguments=None):
    options = parse(arguments)
    declared = discover()
    results = Results.load(options.results) if options.k or options.resume else Results()
    chosen = [
        workload
        for name, (module, workload) in declared.items()
        if not options.k or any(map(options.k.search, (name, workload.section, module)))
        if not (options.resume and name in results.rows and not results.rows[name].failure)
    ]
    if options.list:
        print("\n".join(workload.name for workload in chosen))
        return 0
    if not (chosen or options.write_docs or options.resume):
        sys.exit("no workload matches; --list names them")

    partial = options.write_docs and (options.k or options.resume)
    published = Published.load(ROOT / "docs" / "performance.md") if partial else Published()
    rows = _run(chosen, results, options) if chosen else {}
    if options.against:
        print(_comparison(results.rows | rows, options.against))
    if failed := [name for name, row in rows.items() if row.failure]:
        print(f"\nFailed: {'; '.join(failed)}")
    if options.write_docs:
        from tests.benchmarks import page

        if published.rates and published.rates.device != results.rates["device"]:
            published = Published()  # Another machine's rows do not belong beside these.
        workloads = [workload for _, workload in declared.values()]
        page.write(workloads, results, ROOT / "docs", published)
    return 1 if failed else 0


def _run(chosen, results, options):
    try:
        blas.loaded()  # Every contender inherits NumPy's.
    except blas.FallbackError as error:
        sys.exit(str(error))
    rates = floors.measure()
    rates = rates.best(floors.Rates(**results.rates)) if results.rates else rates
    results.rates = asdict(rates)
    print(rates)

    rows, start = {}, time.monotonic()
    rounds = 1 if options.check else runner.ROUNDS
    with closing(Checkout(options.against)) if options.against else nullcontext() as checkout:
        for number, workload in enumerate(chosen, 1):
            elapsed = time.monotonic() - start
            print(f"\n[{number}/{len(chosen)}, {elapsed:.0f} s] {workload.name}", flush=True)
            row = runner.run(
                workload, rounds=rounds, extras=not options.no_extras, checkout=checkout
            )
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
    shown = cells.of(workload, row)
    if row.remote:
        shown["sent and returned"] = cells.duration(row.remote.seconds)
        shown["stored"] = cells.duration(row.stored.seconds)
    if row.grown:
        growth = cells.times(row.grown.seconds / row.ours.seconds)
        shown["at ten times the size"] = f"{growth} the time, {cells.memory(row.grown.peak)}"
    if row.baseline:
        shown["against the checkout"] = cells.times(row.gain())
    parts = [f"{heading}: {text}" for heading, text in shown.items() if text != cells.NONE]
    return "\n".join("  " + " | ".join(parts[at : at + 4]) for at in range(0, len(parts), 4))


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
    sys.exit(main())
