"""Writes the GPU page's figures from a folder of ``make gpu-check``.

``python -m bench.gpu.page [FOLDER]``
"""

import json
import re
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "gpu-performance.md"
# The page's own words are kept, and what lies between these is replaced.
FIGURES = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.DOTALL)
# Of the card's copy bandwidth, for an op that memory limits.
TARGET_SHARE = 0.8


def figures(results, commit):
    rows = results["rows"]
    if failed := [name for name, row in rows.items() if "failure" in row]:
        sys.exit(f"No page is written while rows fail: {'; '.join(failed)}")
    copy, flops = results["floors"]["copy"], results["floors"]["flops"]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    ahead = sum(row["seconds"]["ours"] <= row["seconds"]["PyTorch"] for row in rows.values())
    verdicts = [met for row in rows.values() for _, met in _targets(row, copy, rows)]
    lines = [
        f"One {results['card']}, with {versions}, at commit {commit}. It copied",
        f"{copy / 1e12:.2f} TB/s, counting bytes read and written, and multiplied "
        f"float32 matrices at {flops / 1e12:.0f} TFLOP/s.",
        "",
        f"Tensorwire is faster than PyTorch in float32 in {ahead} of {len(rows)} rows, and meets "
        f"{sum(verdicts)} of {len(verdicts)} targets.",
        "",
        "| workload | ours, ms | of that in kernels | PyTorch, ms (ratio) | its other form | "
        "of copy bandwidth: call, kernels | targets | first call, s |",
        "| --- " * 8 + "|",
        *(f"| {' | '.join(_cells(name, row, copy, rows))} |" for name, row in rows.items()),
    ]
    return "\n".join(lines) + "\n"


def _cells(name, row, copy, rows):
    seconds = row["seconds"]
    ours, busy = seconds["ours"], _in_kernels(row)

    def peer(name):
        ratio = seconds[name] / ours
        shown = f"{ratio:.2f}×" if ratio < 10 else f"{ratio:.0f}×"
        return f"{1000 * seconds[name]:.3g} ({shown if ratio >= 1 else f'**{shown}**'})"

    others = [f"{each.split(', ')[1]}: {peer(each)}" for each in seconds if ", " in each]
    shares = [f"{row['bytes'] / copy / t:.0%}" for t in (ours, busy) if row["bytes"] and t]
    targets = [
        f"{goal} {'met' if met else '**missed**'}" for goal, met in _targets(row, copy, rows)
    ]
    return [
        name,
        f"{1000 * ours:.3g}",
        f"{1000 * busy:.3g}" if busy else "-",
        peer("PyTorch"),
        *(", ".join(parts) or "-" for parts in (others, shares, targets)),
        f"{row['first call']:.2f}",
    ]


def _in_kernels(row):
    return sum(taken for _, taken in row["kernels"].values())


def _targets(row, copy, rows):
    seconds = row["seconds"]
    for peer, target in row["targets"].items():
        if target:
            yield f"{target:g}×{peer.partition(',')[2]}", seconds[peer] >= target * seconds["ours"]
    if row["beside"] and (other := rows.get(row["beside"][0])):
        _, label, target = row["beside"]
        yield f"{target:g}× {label}", other["seconds"]["ours"] >= target * seconds["ours"]
    if most := row["host target"]:
        yield f"host {1000 * most:g} ms", seconds["ours"] - _in_kernels(row) <= most
    if row["bytes"]:
        yield f"{TARGET_SHARE:.0%}", row["bytes"] / copy >= TARGET_SHARE * seconds["ours"]


def main(folder="build/gpu-check", page=PAGE):
    results, summary = (
        json.loads(Path(folder, name).read_text("utf-8"))
        for name in ("benchmark.json", "summary.json")
    )
    text = figures(results, summary["commit"])
    page.write_text(FIGURES.sub(lambda _: text, page.read_text("utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
