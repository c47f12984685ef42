"""Writes docs/performance.md, its chart, and the README's words on that chart."""

import contextlib
import platform
import re
import statistics
from importlib import metadata

from bench import cells, chart, postgres, runner
from bench.floors import Rates
from bench.indexes import RECALL

PACKAGES = (
    *("numpy", "numba", "grpcio", "torch", "faiss-cpu", "scipy", "pykdtree", "simsimd"),
    *("paddlepaddle", "pyarrow", "lancedb", "qdrant-edge-py", "chromadb", "scikit-learn"),
    *("pynndescent", "bm25s"),
)
# The README's own words are kept, and what lies between these is replaced.
CAPTION = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.DOTALL)

METHOD = f"""\
## Method

- A library is compared with the embedded client, and a server with our server, on the same cores.
  Every contender has its own process and the same number of threads.
- After a warm-up, in which the compact copy of a stored corpus is built, the contenders take turns
  of at least {runner.TURN_SECONDS * 1000:.0f} ms. A time is the median of all calls.
- In the rows on all pairs a call takes seconds or minutes, so each contender makes one. An index is
  built within that time. The error is the share of the checked rows that are wrong, or for an
  index of the true pairs that it missed.
- A peer gets its fastest form, which is named after its time. An approximate one gets the least
  effort that finds {RECALL:.0%} of the true neighbours, up to a limit. Its recall is given.
- **Peer** is the fastest one, unless the row is about a particular one. **Ratio** is its time over
  ours, so below 1 we lose.
- **Of floor** is the time that the machine's rates allow a plain implementation, over our time. It
  passes 100% where a kernel avoids some of the work, or where the data stays in the cache.
- **Error** is the largest over a sample of the result, against float64 or exact values. It is
  relative for distances, and a search's indices count too. A row fails if ours is too large.
- **Peak memory** is how far resident memory rises in one call. For a server it is the whole
  process, with its stored tensors.
- Inputs are float32 and Gaussian unless the row says otherwise. Embeddings are of lines in the
  source of Python and its packages, with 384 features: *sentence* ones from all-MiniLM-L6-v2, *e5*
  from e5-small-v2, and *static* ones the mean of that model's input vectors. No transformer has
  run on those, and most of their lines are code, but they are cheap enough to make a million.

`make bench BENCH=--write-docs` runs every row and writes this page. `python -m bench --help` tells
how to pick rows, resume a run, and compare with another checkout."""


def write(workloads, results, root):
    """Rows that failed or did not run are only named."""
    rates = Rates(**results.rates)
    ran = [(w, results.rows[w.name]) for w in workloads if w.name in results.rows]
    measured = [(workload, row) for workload, row in ran if not row.failure]
    for workload, row in measured:  # A later run of other rows may have raised the rates.
        row.floor = rates.floor(workload)
    raced = [(workload, row) for workload, row in measured if row.lead(workload)]
    won = sum(row.lead(workload) >= 1 for workload, row in raced)
    score = f"Tensorwire is the fastest in {won} of the {len(raced)} rows that time other projects."
    parts = [
        "# Performance",
        "Latency and throughput on a CPU. [GPU performance](gpu-performance.md) has its own page.",
        "![Speed as a multiple of the fastest peer's](performance.svg)",
        score,
    ]
    for title in dict.fromkeys(workload.section for workload in workloads):
        parts += [f"## {title}", *_section([w for w in workloads if w.section == title], results)]
    parts += ["## Machine", *_machine(rates, [row for _, row in measured]), METHOD]

    (docs := root / "docs").mkdir(exist_ok=True)
    (docs / "performance.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    charted = [(workload, row) for workload, row in raced if workload.chart] or raced
    if bars := [(w.name, row.fastest(), row.lead(w)) for w, row in charted]:
        chart.draw(bars, rates.device, docs / "performance.svg")
        caption = f"These were measured on one machine: {rates.device}.\n{score}\n"
        readme = root / "README.md"
        readme.write_text(CAPTION.sub(lambda _: caption, readme.read_text("utf-8")), "utf-8")


def _section(workloads, results):
    ran = [(w, results.rows[w.name]) for w in workloads if w.name in results.rows]
    if measured := [(workload, row) for workload, row in ran if not row.failure]:
        yield _table([{"workload": w.name, **cells.of(w, row)} for w, row in measured])
    yield from cells.growths(workloads, results.rows)
    lost = (w.handicap for w, row in measured if w.handicap and (row.ratio(w) or 1) < 1)
    yield from dict.fromkeys(lost)
    if failed := [workload.name for workload, row in ran if row.failure]:
        yield f"Failed, and so not published: {'; '.join(failed)}."
    if not ran:
        yield "Not measured."
    elif missing := [w.name for w in workloads if w.name not in results.rows]:
        yield f"Not measured: {'; '.join(missing)}."


def _machine(rates, rows):
    versions = {"Python": platform.python_version()}
    for name in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    named = ", ".join(map(" ".join, (versions | postgres.versions()).items()))
    yield f"{rates}."
    yield f"{platform.system()} on {platform.machine()}, with {named}."
    if libraries := {name: text for row in rows for name, text in row.blas.items()}:
        yield "BLAS: " + "; ".join(f"{name} has {text}" for name, text in libraries.items()) + "."
    if turns := [row.ours.turns for row in rows if len(row.ours.turns) > 1]:
        spread = statistics.median(max(times) / min(times) - 1 for times in turns)
        yield f"Noise: in a typical row, our slowest turn took {spread:.0%} more than our fastest."


def _table(lines):
    """Markdown for rows of cells by their headings, less the columns that are empty throughout."""
    headings = [h for h in lines[0] if any(line[h] != cells.NONE for line in lines)]
    table = [headings, ["---"] * len(headings)]
    table += [[line[h].replace("|", r"\|") for h in headings] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in table)
