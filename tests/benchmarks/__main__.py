"""Times each workload beside its peers, checks the results, and can write docs/performance.md."""

import argparse
import re
import sys
import time
from dataclasses import asdict
from pathlib import Path

from tests.benchmarks import cells, floors, runner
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
        "and keep the saved results of the last run for the rest",
    )
    parser.add_argument("--list", action="store_true", help="name the rows and run nothing")
    parser.add_argument(
        "--check", action="store_true", help="compile and check results, with one timed turn"
    )
    parser.add_argument(
        "--no-extras", action="store_true", help="leave out remote calls and ten times the size"
    )
    parser.add_argument("--write-docs", action="store_true", help="write the page and its chart")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "benchmarks.json")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    declared = discover()
    chosen = [
        workload
        for key, (module, workload) in declared.items()
        if not options.k or any(map(options.k.search, (key, workload.section, module)))
    ]
    if options.list:
        print("\n".join(workload.key for workload in chosen))
        return 0
    if not chosen and not options.write_docs:
        sys.exit("no workload matches; --list names them")

    results = Results.load(options.results) if options.k else Results()
    failed = _run(chosen, results, options)
    if failed:
        print(f"\nFailed: {'; '.join(failed)}")
    elif options.write_docs:
        from tests.benchmarks import page

        page.write([workload for _, workload in declared.values()], results, ROOT / "docs")
    return 1 if failed else 0


def _run(chosen, results, options):
    rates = {}
    for kind in sorted({workload.device for workload in chosen}):
        rates[kind] = floors.measure(kind)
        if rates[kind]:
            if kind in results.rates:
                rates[kind] = rates[kind].best(floors.Rates(**results.rates[kind]))
            results.rates[kind] = asdict(rates[kind])
        print(rates[kind] or "No GPU, so its rows are left out.")

    failed, start = [], time.monotonic()
    for workload in chosen:
        if rates[workload.device] is None:
            continue
        print(f"\n[{time.monotonic() - start:.0f} s] {workload.key}", flush=True)
        rounds = 1 if options.check else runner.ROUNDS
        row = runner.run(workload, rounds=rounds, extras=not options.no_extras)
        row.floor = rates[workload.device].floor(workload)
        print(_describe(workload, row), flush=True)
        if row.failure:
            failed.append(workload.key)
        if not options.check:
            results.rows[workload.key] = row
            results.save(options.results)
    return failed


def _describe(workload, row):
    if row.failure:
        return f"  FAILED: {row.failure}"
    shown = cells.of(workload, row)
    if row.remote:
        shown["through a server"] = cells.duration(row.remote.seconds)
    if row.grown:
        growth = cells.times(row.grown.seconds / row.ours.seconds)
        shown["at ten times the size"] = f"{growth} the time, {cells.memory(row.grown.peak)}"
    parts = [f"{heading}: {text}" for heading, text in shown.items() if text != cells.NONE]
    return "\n".join("  " + " | ".join(parts[at : at + 4]) for at in range(0, len(parts), 4))


if __name__ == "__main__":
    sys.exit(main())
