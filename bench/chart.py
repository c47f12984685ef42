"""Draws the README's chart: our speed as a multiple of the fastest peer's, one bar per workload."""

from bench import cells

AHEAD, BEHIND, INK = "#1f6fb2", "#c8553d", "#333333"
TICKS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


def draw(bars, device, path):
    """Each bar is a workload's name, its fastest peer's, and the ratio."""
    import matplotlib
    from matplotlib.figure import Figure

    names, peers, ratios = zip(*bars, strict=True)
    figure = Figure(figsize=(11, 1.2 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    # On a log scale from 1, twice as fast and twice as slow are bars of the same length.
    axes.barh(
        names,
        [ratio - 1 for ratio in ratios],
        left=1,
        height=0.65,
        color=[AHEAD if ratio >= 1 else BEHIND for ratio in ratios],
    )
    for position, (peer, ratio) in enumerate(zip(peers, ratios, strict=True)):
        label = f"{cells.times(ratio)} {peer}"
        axes.text(max(ratio, 1) * 1.05, position, label, va="center", fontsize=9, color=INK)
    axes.axvline(1, color=INK, linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}×" for tick in TICKS])
    axes.set_xlim(0.8 * min([1, *ratios]), 12 * max([1, *ratios]))
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.minorticks_off()
    axes.tick_params(length=0, labelsize=9, labelcolor=INK)
    axes.grid(axis="x", color="#e4e4e4")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    figure.suptitle(f"Speed as a multiple of the fastest other library's ({device})", color=INK)
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorwire"}):
        figure.savefig(path, metadata={"Date": None})
