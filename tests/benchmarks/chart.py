"""Draws the README's chart: our speed as a multiple of the fastest peer's, one bar per workload."""

from tests.benchmarks import cells

AHEAD, BEHIND, INK = "#1f6fb2", "#c8553d", "#333333"
TICKS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


def draw(entries, device, path):
    """Shows the rows that ask for it, or else all that have a target."""
    import matplotlib
    from matplotlib.figure import Figure

    raced = [entry for entry in entries if entry.lead is not None]
    shown = [e for e in raced if e.workload.chart] or [e for e in raced if e.workload.target]
    ratios = [entry.lead for entry in shown]

    figure = Figure(figsize=(9, 1.2 + 0.3 * len(shown)), layout="constrained")
    axes = figure.subplots()
    # On a log scale from 1, twice as fast and twice as slow are bars of the same length.
    axes.barh(
        [entry.workload.name for entry in shown],
        [ratio - 1 for ratio in ratios],
        left=1,
        height=0.65,
        color=[AHEAD if ratio >= 1 else BEHIND for ratio in ratios],
    )
    for position, (entry, ratio) in enumerate(zip(shown, ratios, strict=True)):
        label = f"{cells.times(ratio)} {entry.fastest}"
        axes.text(max(ratio, 1) * 1.05, position, label, va="center", fontsize=9, color=INK)
    axes.axvline(1, color=INK, linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}×" for tick in TICKS])
    axes.set_xlim(0.8 * min([1, *ratios]), 6 * max([1, *ratios]))
    axes.set_ylim(len(shown) - 0.4, -0.6)
    axes.minorticks_off()
    axes.tick_params(length=0, labelsize=9, labelcolor=INK)
    axes.grid(axis="x", color="#e4e4e4")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    figure.suptitle(f"Speed as a multiple of the fastest other library's ({device})", color=INK)
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorwire"}):
        figure.savefig(path, metadata={"Date": None})
