"""Writes docs/performance.md from the results."""

import contextlib
import platform
import statistics
from importlib import metadata

from tests.benchmarks import cells, chart, runner
from tests.benchmarks.floors import Rates

PACKAGES = (
    *("numpy", "numba", "grpcio", "torch", "faiss-cpu", "scipy", "pykdtree", "simsimd"),
    *("paddlepaddle", "pyarrow", "lancedb", "qdrant-edge-py"),
)
# Sections whose headings start with these come first, and the rest as they are declared.
FIRST = (
    "Search",
    "Collections",
    "Pipelines",
    "Distances",
    "Memory",
    "Hierarchical",
    "Matrix",
    "The wire",
)
# A call with stored inputs and a stored result should keep this share of the bare kernel's speed.
STORED_TARGET = 0.7

METHOD = f"""\
## Method

- Inputs are float32 and Gaussian unless the row says otherwise.
- Searches, and other rows whose memory is marked "server", go through the client to a real server
  on the same cores. The rest call the Numba kernels with no transport.
- Every contender has its own process and the same number of threads. After a warm-up call they
  take up to {runner.ROUNDS} turns each, of at least {runner.TURN_SECONDS * 1000:.0f} ms.
  A turn starts once the last one's threads are idle. A time is the median of all calls. A contender
  stops after {runner.ENOUGH_SECONDS:g} s of turns, and so does a peer that is more than
  {runner.OUT_OF_THE_RACE:g} times slower than the fastest.
- A peer gets its best form. Where a library has several, each is tried, and the fastest is named
  after its time. Its OpenBLAS is told the CPU's kernel, and no row is published against a
  slower one.
- **Peer** is the fastest other library, unless the target is set against a particular one.
  **Ratio** is its time over ours, so below 1 we lose.
- **Of floor** is the time that the machine's rates above allow for a plain implementation's bytes
  or operations, over our time. It passes 100% where a kernel avoids some of that work, as a search
  does by screening a compact copy, or where the data stays in the cache.
- **Error** is the largest over a sample of the result, against float64 or exact values. It is
  relative for distances, absolute for cosines and integers, and relative to the largest value for
  sums that cancel. A search's indices count too: each must name a distinct, eligible row whose true
  distance is that of its place, which allows for ties. A row fails if ours is above its tolerance.
- **Peak memory** is how far resident memory rises in one call: the outputs and the scratch. For a
  server it is the whole process, with its stored tensors. The slowest calls are not measured."""


def write(workloads, results, folder):
    """Rows that failed, or did not run, are only named."""
    rates = Rates(**results.rates)
    ran = [(w, results.rows[w.name]) for w in workloads if w.name in results.rows]
    rows = [(workload, row) for workload, row in ran if not row.failure]
    for workload, row in rows:  # A later run of other rows may have raised the rates.
        row.floor = rates.floor(workload)
    rows.sort(key=lambda pair: [not pair[0].section.startswith(start) for start in FIRST])
    left_out = {
        "Failed, and so not published": [workload.name for workload, row in ran if row.failure],
        "Not measured": [w.name for w in workloads if w.name not in results.rows],
    }
    parts = [
        "# Performance",
        "Latency and throughput on a CPU. [GPU performance](gpu-performance.md) has its own page.",
        "`make bench` runs the benchmark, and `python -m tests.benchmarks --write-docs` also "
        "writes this page. `-k PATTERN` repeats some rows only, and `--against CHECKOUT` compares "
        "with another version in the same run.",
        "![Speed as a multiple of the fastest peer's](performance.svg)",
        *_summary(rows),
        *(f"{why}: {'; '.join(names)}." for why, names in left_out.items() if names),
        *_machine(rates, rows),
        *_sections(rows),
        *_shortfalls(rows),
        *_remote_calls(rows),
        *_growth(rows),
        METHOD,
    ]
    folder.mkdir(exist_ok=True)
    chart.draw(rows, rates.device, folder / "performance.svg")
    (folder / "performance.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _summary(rows):
    won = [ratio >= 1 for _, row in rows if (ratio := row.lead()) is not None]
    met = [met for workload, row in rows if (met := row.met(workload)) is not None]
    met += [row.stored_share() >= STORED_TARGET for _, row in rows if row.stored]
    yield (
        f"Tensorwire is faster than every peer in {sum(won)} of {len(won)} rows, "
        f"and meets {sum(met)} of {len(met)} targets."
    )


def _shortfalls(rows):
    short = [(w, row) for w, row in rows if row.met(w) is False or (row.lead() or 1) < 1]
    handicaps = list(dict.fromkeys(w.handicap for w, _ in short if w.handicap))
    lines = [
        (
            w,
            {
                "against the fastest peer": cells.times(row.lead()),
                "target": cells.target(w, row),
                "see": str(handicaps.index(w.handicap) + 1) if w.handicap else cells.NONE,
            },
        )
        for w, row in short
    ]
    if lines:
        yield "## Rows that lose, or miss their target"
        yield _table(lines)
    if handicaps:
        yield "\n".join(f"{number}. {text}" for number, text in enumerate(handicaps, 1))


def _machine(rates, rows):
    versions = [f"Python {platform.python_version()}"]
    for name in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    yield "## Machine"
    yield f"{rates}."
    yield f"{platform.system()} on {platform.machine()}, with {', '.join(versions)}."
    if libraries := {name: text for _, row in rows for name, text in row.blas.items()}:
        yield "BLAS: " + "; ".join(f"{name} has {text}" for name, text in libraries.items()) + "."
    turns = [row.ours.turns for _, row in rows if len(row.ours.turns) > 1]
    if turns:
        spread = statistics.median(max(times) / min(times) - 1 for times in turns)
        yield f"Noise: in a typical row, our slowest turn took {spread:.0%} more than our fastest."


def _sections(rows):
    for section in dict.fromkeys(workload.section for workload, _ in rows):
        yield f"## {section}"
        yield _table((w, cells.of(w, row)) for w, row in rows if w.section == section)


def _remote_calls(rows):
    lines = []
    for workload, row in rows:
        if row.remote and (rival := row.fastest()):
            peer, share = row.peers[rival].seconds, row.stored_share()
            verdict = "met" if share >= STORED_TARGET else "**missed**"
            line = {
                "peer, in process": f"{rival} {cells.duration(peer)}",
                "kernel": cells.duration(row.ours.seconds),
                "sent and returned": cells.duration(row.remote.seconds),
                "pays off": _pays_off(peer / row.remote.seconds),
                "stored": cells.duration(row.stored.seconds),
                "stored, pays off": _pays_off(peer / row.stored.seconds),
                f"of the kernel's speed (target {STORED_TARGET:g})": f"{share:.3f}, {verdict}",
            }
            lines.append((workload, line))
    if lines:
        yield "## When a remote call pays off"
        yield (
            "The same ops through the client and a local server, called in two ways. A call pays "
            "off if it beats the fastest peer in your own process."
        )
        yield (
            "- **Sent and returned:** `client.transpose(matrix)`. The inputs and the result cross "
            "the wire, but for a model's weights.\n"
            '- **Stored:** `p = client.pipeline(); p.run(p.put("out", p.transpose("matrix")))`. '
            "In a [pipeline](pipelines.md), both stay on the server."
        )
        yield _table(lines)


def _pays_off(ratio):
    return f"{'yes' if ratio > 1 else 'no'}, {cells.times(ratio)}"


def _growth(rows):
    lines = [
        (
            workload,
            {
                "time": cells.duration(row.ours.seconds),
                "at ten times": cells.duration(row.grown.seconds),
                "growth": cells.times(row.grown.seconds / row.ours.seconds),
                "peak memory": cells.memory(row.ours.peak),
                "memory at ten times": cells.memory(row.grown.peak),
            },
        )
        for workload, row in rows
        if row.grown
    ]
    if lines:
        yield "## Ten times the work"
        yield _table(lines)


def _table(lines):
    """Markdown for ``(workload, cells)`` pairs, less the columns that are empty throughout."""
    lines = [{"workload": workload.name, **line} for workload, line in lines]
    headings = [name for name in lines[0] if any(line[name] != cells.NONE for line in lines)]
    table = [headings, ["---"] * len(headings)]
    table += [[line[name].replace("|", r"\|") for name in headings] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in table)
