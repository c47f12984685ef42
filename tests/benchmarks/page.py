"""Writes docs/performance.md from the results."""

import contextlib
import platform
from importlib import metadata

from tests.benchmarks import cells, chart, runner
from tests.benchmarks.floors import Rates

PACKAGES = (
    *("numpy", "numba", "grpcio", "torch", "faiss-cpu", "scipy", "scikit-learn", "simsimd"),
    *("paddlepaddle", "pyarrow", "cupy-cuda12x", "cupy-cuda13x"),
)

# Sections whose headings start with these come first, and the rest as they are declared.
FIRST = ("Search", "Distances", "Memory", "Hierarchical", "Matrix", "The wire")

CAUSES = """\
- Euclidean distances take a subtraction and a multiply-add for each coordinate, and then a root.
  The peers take one matrix product, which is why they are wrong far from the origin. FAISS's
  time leaves out the roots.
- PyTorch's backward pass is given the distances. `cdist_grad` has to compute them again.
- A search pays for a call to the server, and the peers do not. On a small corpus that is much of
  the time. On tight clusters the screens rule out few rows, and the rest are scored in float64.
- A large `matmul` calls the same BLAS as NumPy, so it can only be level."""

METHOD = f"""\
## Method

- Inputs are float32 and Gaussian unless the row says otherwise.
- Rows whose memory is marked "server" go through the client to a real server on the same cores.
  The rest call the Numba kernels with no transport.
- Every contender has its own process and the same number of threads. After a warm-up call they
  take {runner.ROUNDS} turns each, of at least {runner.TURN_SECONDS * 1000:.0f} ms.
  A turn starts once the last one's threads are idle. A time is the median of all calls. A peer
  more than {runner.OUT_OF_THE_RACE:g} times slower than the fastest stops taking turns.
- On a virtual machine that shares its cores, ratios move by a quarter from one run to the next.
- **Peer** is the fastest other library, unless the target is set against a particular one.
  **Ratio** is its time over ours, so below 1 we lose.
- **Of floor** is the time that the machine's rates above allow for a plain implementation's bytes
  or operations, over our time. It passes 100% where a kernel avoids some of that work, as a search
  does by screening a compact copy, or where the data stays in the cache.
- **Error** is the largest over a sample of the result, against float64 or exact values. It is
  relative for distances, absolute for cosines and integers, and relative to the largest value for
  sums that cancel. The run fails if ours is above the row's tolerance.
- **Peak memory** is how far resident memory rises in one call: the outputs and the scratch. For a
  server it is the whole process, with its stored tensors."""


def write(workloads, results, folder):
    rows = [(w, results.rows[w.key]) for w in workloads if w.key in results.rows]
    if broken := [workload.key for workload, row in rows if row.failure]:
        raise SystemExit(f"No page is written while rows fail: {'; '.join(broken)}")
    for workload, row in rows:  # A later run of other rows may have raised the rates.
        row.floor = Rates(**results.rates[workload.device]).floor(workload)
    rows.sort(key=lambda pair: [not pair[0].section.startswith(start) for start in FIRST])
    cpu = [(workload, row) for workload, row in rows if workload.on != "gpu"]
    gpu = [(workload, row) for workload, row in rows if workload.on == "gpu"]
    unmeasured = [w.name for w in workloads if w.on != "gpu" and w.key not in results.rows]
    parts = [
        "# Performance",
        "`make bench` runs the benchmark, and `python -m tests.benchmarks --write-docs` also "
        "writes this page. `-k PATTERN` repeats some rows only.",
        "![Speed as a multiple of the fastest peer's](performance.svg)",
        *_summary(cpu),
        *([f"Not measured: {'; '.join(unmeasured)}."] if unmeasured else []),
        *_machine(results),
        *_sections(cpu),
        *_shortfalls(cpu),
        *_remote_calls(cpu),
        *_growth(cpu),
        *_gpu(gpu, results),
        METHOD,
    ]
    folder.mkdir(exist_ok=True)
    chart.draw(cpu, Rates(**results.rates["cpu"]).device, folder / "performance.svg")
    (folder / "performance.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _summary(rows):
    won = [ratio >= 1 for _, row in rows if (ratio := row.lead()) is not None]
    met = [met for workload, row in rows if (met := row.met(workload)) is not None]
    yield (
        f"Tensorwire is faster than every peer in {sum(won)} of {len(won)} rows, "
        f"and meets {sum(met)} of {len(met)} targets."
    )


def _shortfalls(rows):
    lines = [
        (w, {"against the fastest peer": cells.times(row.lead()), "target": cells.target(w, row)})
        for w, row in rows
        if row.met(w) is False or (row.lead() or 1) < 1
    ]
    if lines:
        yield "## Rows that lose, or miss their target"
        yield _table(lines)
        yield CAUSES


def _machine(results):
    versions = [f"Python {platform.python_version()}"]
    for name in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    yield "## Machine"
    yield f"{Rates(**results.rates['cpu'])}."
    yield f"{platform.system()} on {platform.machine()}, with {', '.join(versions)}."


def _sections(rows):
    for section in dict.fromkeys(workload.section for workload, _ in rows):
        yield f"## {section}"
        yield _table((w, cells.of(w, row)) for w, row in rows if w.section == section)


def _remote_calls(rows):
    lines = []
    for workload, row in rows:
        if row.remote and (rival := row.fastest()):
            peer = row.peers[rival].seconds
            wire = max(row.remote.seconds - row.ours.seconds, 0)
            line = {
                "kernel": cells.duration(row.ours.seconds),
                "through a server": cells.duration(row.remote.seconds),
                "larger cost": "the wire" if wire > row.ours.seconds else "the work",
                "peer, in process": f"{rival} {cells.duration(peer)}",
                "ratio": cells.times(peer / row.remote.seconds),
                "pays off": "yes" if row.remote.seconds < peer else "no",
            }
            lines.append((workload, line))
    if lines:
        yield "## When a remote call pays off"
        yield (
            "The same calls through the client and a local server. Inputs that are not stored "
            "travel with each call, and so does the result. A call pays off if it still beats the "
            "fastest peer in your own process. Where the wire is the larger cost, store the inputs."
        )
        yield _table(lines)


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


def _gpu(rows, results):
    yield "## GPU"
    if not rows:
        yield "This machine has no GPU, so there is no GPU figure. With one, the run adds a table."
        return
    yield f"{Rates(**results.rates['gpu'])}. Inputs are on the device, and times are CUDA events."
    yield _table((workload, cells.of(workload, row)) for workload, row in rows)


def _table(lines):
    """Markdown for ``(workload, cells)`` pairs, less the columns that are empty throughout."""
    lines = [{"workload": workload.name, **line} for workload, line in lines]
    headings = [name for name in lines[0] if any(line[name] != cells.NONE for line in lines)]
    table = [headings, ["---"] * len(headings)]
    table += [[line[name].replace("|", r"\|") for name in headings] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in table)
