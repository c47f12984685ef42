"""Writes docs/performance.md from the results."""

import contextlib
import platform
import re
import statistics
from importlib import metadata
from typing import NamedTuple

from tests.benchmarks import cells, chart, runner
from tests.benchmarks.floors import Rates
from tests.benchmarks.published import Published
from tests.benchmarks.workload import ALONE, Workload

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
STORED_SHARE = f"of the kernel's speed (target {STORED_TARGET:g})"
# The tables that a row may be in, beside its section's.
SHORTFALLS = "Rows that lose, or miss their target"
REMOTE_CALLS = "When a remote call pays off"
GROWTH = "Ten times the work"
LEAD = "against the fastest peer"

METHOD = f"""\
## Method

- Inputs are float32 and Gaussian unless the row says otherwise.
- The embeddings are of lines in the source of Python and its packages, with 384 features.
  *Sentence* embeddings are from all-MiniLM-L6-v2, and *e5* from e5-small-v2. *Static* ones are the
  mean of that model's input vectors for a line's tokens.
- A stored corpus is searched until its compact copy is whole, unless the row says otherwise.
- Searches, and other rows whose memory is marked "server", go through the client to a real server
  on the same cores. The rest call the Numba kernels with no transport.
- Every contender has its own process and the same number of threads. After a warm-up they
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


class Entry(NamedTuple):
    """What the page says of one workload."""

    workload: Workload
    # Its cells in each table that has it, by the table's heading.
    lines: dict
    # The fastest peer, and our speed as a multiple of that one's.
    fastest: str | None
    lead: float | None


def write(workloads, results, folder, published=None):
    """Rows that failed are only named. So are those that did not run, unless ``published``."""
    published, rates = published or Published(), Rates(**results.rates)
    kept = {w.name for w in workloads if w.name in published.lines and w.name not in results.rows}
    if kept:
        rates = published.rates
    ran = [(w, results.rows[w.name]) for w in workloads if w.name in results.rows]
    rows = [(workload, row) for workload, row in ran if not row.failure]
    for workload, row in rows:  # A later run of other rows may have raised the rates.
        row.floor = rates.floor(workload)
    measured = {workload.name: _measured(workload, row) for workload, row in rows}
    entries = [
        measured.get(w.name) or _kept(w, published.lines[w.name])
        for w in workloads
        if w.name in measured or w.name in kept
    ]
    entries.sort(key=lambda e: [not e.workload.section.startswith(start) for start in FIRST])
    left_out = {
        "Failed, and so not published": [workload.name for workload, row in ran if row.failure],
        "Not measured": [w.name for w in workloads if w.name not in {*results.rows, *kept}],
    }
    parts = [
        "# Performance",
        "Latency and throughput on a CPU. [GPU performance](gpu-performance.md) has its own page.",
        "`make bench` runs the benchmark, and `python -m tests.benchmarks --write-docs` also "
        "writes this page. `-k PATTERN` repeats some rows and keeps the others, and "
        "`--against CHECKOUT` compares with another version in the same run.",
        "![Speed as a multiple of the fastest peer's](performance.svg)",
        *_summary(entries),
        *(f"{why}: {'; '.join(names)}." for why, names in left_out.items() if names),
        "## Machine",
        *(_same_machine(published) if kept else _machine(rates, rows)),
        *_sections(entries),
        *_shortfalls(entries),
        *_remote_calls(entries),
        *_growth(entries),
        METHOD,
    ]
    folder.mkdir(exist_ok=True)
    chart.draw(entries, rates.device, folder / "performance.svg")
    (folder / "performance.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _measured(workload, row):
    lines, lead = {workload.section: cells.of(workload, row)}, row.lead()
    if row.met(workload) is False or (lead or 1) < 1:
        lines[SHORTFALLS] = {LEAD: cells.times(lead), "target": cells.target(workload, row)}
    if row.remote and (rival := row.fastest()):
        peer, share = row.peers[rival].seconds, row.stored_share()
        lines[REMOTE_CALLS] = {
            "peer, in process": f"{rival} {cells.duration(peer)}",
            "kernel": cells.duration(row.ours.seconds),
            "sent and returned": cells.duration(row.remote.seconds),
            "pays off": _pays_off(peer / row.remote.seconds),
            "stored": cells.duration(row.stored.seconds),
            "stored, pays off": _pays_off(peer / row.stored.seconds),
            STORED_SHARE: f"{share:.3f}, {'met' if share >= STORED_TARGET else '**missed**'}",
        }
    if row.grown:
        lines[GROWTH] = {
            "time": cells.duration(row.ours.seconds),
            "at ten times": cells.duration(row.grown.seconds),
            "growth": cells.times(row.grown.seconds / row.ours.seconds),
            "peak memory": cells.memory(row.ours.peak),
            "memory at ten times": cells.memory(row.grown.peak),
        }
    return Entry(workload, lines, row.fastest(), lead)


def _kept(workload, lines):
    """From the cells of an earlier page. The workload may since have moved to another section."""
    extras = {title: lines[title] for title in (SHORTFALLS, REMOTE_CALLS, GROWTH) if title in lines}
    own = next(iter(lines.values()))
    peers = {
        name: cells.seconds(time)
        for heading in ("peer", "other peers (error)")
        for name, time in re.findall(r"(?:^|; )([^;]+?) ([\d.]+ m?s)\b", own.get(heading, ""))
    }
    fastest, lead = min(peers, key=peers.get, default=None), None
    if fastest not in (None, ALONE):
        shown = extras[SHORTFALLS][LEAD] if SHORTFALLS in extras else own["ratio"]
        if SHORTFALLS in extras or own["peer"].startswith(f"{fastest} "):
            lead = float(shown.removesuffix("×"))
        else:
            lead = peers[fastest] / cells.seconds(own["ours"])
    return Entry(workload, {workload.section: own, **extras}, fastest, lead)


def _lines(entries, title):
    return [(entry.workload, entry.lines[title]) for entry in entries if title in entry.lines]


def _summary(entries):
    won = [entry.lead >= 1 for entry in entries if entry.lead is not None]
    verdicts = [e.lines[e.workload.section].get("target", "") for e in entries]
    verdicts += [line[STORED_SHARE] for _, line in _lines(entries, REMOTE_CALLS)]
    met = [text.endswith("met") for text in verdicts if text.endswith(("met", "**missed**"))]
    yield (
        f"Tensorwire is faster than every peer in {sum(won)} of {len(won)} rows, "
        f"and meets {sum(met)} of {len(met)} targets."
    )


def _shortfalls(entries):
    short = _lines(entries, SHORTFALLS)
    handicaps = list(dict.fromkeys(w.handicap for w, _ in short if w.handicap))
    notes = {text: str(number) for number, text in enumerate(handicaps, 1)}
    if short:
        yield f"## {SHORTFALLS}"
        yield _table((w, line | {"see": notes.get(w.handicap, cells.NONE)}) for w, line in short)
    if notes:
        yield "\n".join(f"{number}. {text}" for text, number in notes.items())


def _versions():
    versions = {"Python": platform.python_version()}
    for name in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _same_machine(published):
    """The earlier paragraphs, and the packages that the new rows had in other versions."""
    paragraphs = [text for text in published.machine if not text.startswith("Some rows had")]
    yield from paragraphs
    packages = [f"{name} {version}" for name, version in _versions().items()]
    if others := [package for package in packages if package not in paragraphs[1]]:
        yield f"Some rows had {', '.join(others)}."


def _machine(rates, rows):
    versions = ", ".join(f"{name} {version}" for name, version in _versions().items())
    yield f"{rates}."
    yield f"{platform.system()} on {platform.machine()}, with {versions}."
    if libraries := {name: text for _, row in rows for name, text in row.blas.items()}:
        yield "BLAS: " + "; ".join(f"{name} has {text}" for name, text in libraries.items()) + "."
    turns = [row.ours.turns for _, row in rows if len(row.ours.turns) > 1]
    if turns:
        spread = statistics.median(max(times) / min(times) - 1 for times in turns)
        yield f"Noise: in a typical row, our slowest turn took {spread:.0%} more than our fastest."


def _sections(entries):
    for section in dict.fromkeys(entry.workload.section for entry in entries):
        yield f"## {section}"
        yield _table(_lines(entries, section))


def _remote_calls(entries):
    if lines := _lines(entries, REMOTE_CALLS):
        yield f"## {REMOTE_CALLS}"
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


def _growth(entries):
    if lines := _lines(entries, GROWTH):
        yield f"## {GROWTH}"
        yield _table(lines)


def _table(lines):
    """Markdown for ``(workload, cells)`` pairs, less the columns that are empty throughout."""
    lines = [{"workload": workload.name, **line} for workload, line in lines]
    # A line from an earlier page lacks the columns that were empty there.
    every = max(lines, key=len)
    headings = [h for h in every if any(line.get(h, cells.NONE) != cells.NONE for line in lines)]
    table = [headings, ["---"] * len(headings)]
    table += [[line.get(h, cells.NONE).replace("|", r"\|") for h in headings] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in table)
