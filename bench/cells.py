"""Figures as text, for the terminal and for the page."""

NONE = "-"


def duration(seconds):
    value, unit = (seconds, "s") if seconds >= 0.9995 else (1000 * seconds, "ms")
    return f"{value:.3g} {unit}"


def times(ratio):
    if ratio is None:
        return NONE
    return f"{ratio:.{0 if ratio >= 100 else 1 if ratio >= 10 else 2 if ratio >= 0.1 else 3}f}×"


def error(value):
    return "0" if value == 0 else f"{value:.0e}".replace("e-0", "e-").replace("e+0", "e")


def memory(nbytes):
    return NONE if nbytes is None else f"{max(nbytes, 0) / 2**20:,.0f} MiB"


def counts(pair):
    calls, launches = pair
    return f"{calls:,} Python calls and {launches} kernel launch{'es' * (launches != 1)}"


def peer_time(name, figures):
    return f"{name} {duration(figures.seconds)}" + (f", {figures.note}" if figures.note else "")


def target(workload, row):
    goals = [
        workload.target and f"{workload.target:.3g}×",
        workload.target_share and f"{workload.target_share:.0%} of floor",
        workload.target_seconds and duration(workload.target_seconds),
        (slowdown := workload.target_slowdown)
        and f"{slowdown[0]:g} × alone + {duration(slowdown[1])}",
        workload.target_counts and counts(workload.target_counts),
    ]
    verdict = {True: "met", False: "missed", None: "not judged"}[row.met(workload)]
    return f"{' and '.join(filter(None, goals))}, {verdict}" if any(goals) else NONE


def growths(workloads, rows):
    """A sentence for each row that has a target for its growth, if the smaller row ran too."""
    for workload in (each for each in workloads if each.target_growth):
        name, *most = workload.target_growth
        both = [rows.get(workload.name), rows.get(name)]
        if all(row and not row.failure and row.ours.peak for row in both):
            large, small = (row.ours for row in both)
            grown = large.seconds / small.seconds, large.peak / small.peak
            verdict = "met" if grown[0] <= most[0] and grown[1] <= most[1] else "missed"
            yield (
                f'"{workload.name}" takes {times(grown[0])} the time of "{name}", and '
                f"{times(grown[1])} the memory. The target is at most {most[0]}× and {most[1]}×, "
                f"and is {verdict}."
            )


def of(workload, row):
    """The cells of a row that ran, by their headings."""
    rival = row.rival(workload)
    peer, served = row.peers.get(rival), workload.on != "embedded"
    others = [
        f"{peer_time(name, figures)} ({error(figures.error)})"
        for name, figures in sorted(row.peers.items(), key=lambda item: item[1].seconds)
        if name != rival
    ]
    others += [f"{name} {why}" for name, why in row.absent.items() if name in workload.peers]
    return {
        "ours": duration(row.ours.seconds) + (f", {counts(row.counts)}" if row.counts else ""),
        "peer": peer_time(rival, peer) if peer else NONE,
        "ratio": times(row.ratio(workload)),
        "of floor": NONE if row.share() is None else f"{row.share():.0%}",
        "our error": error(row.ours.error),
        "peer's error": error(peer.error) if peer else NONE,
        "peak memory": memory(row.ours.peak) + " (server)" * (served and bool(row.ours.peak)),
        "other peers (error)": "; ".join(others) or NONE,
    }
