"""What the benchmark finds, and the file that keeps it between runs."""

import json
from dataclasses import asdict, dataclass, field

from bench.workload import ALONE

# Two processes that run the same code differ by about this share.
NOISE = 0.1


@dataclass
class Figures:
    """One contender's median seconds, error against the reference, and peak bytes."""

    seconds: float
    error: float
    peak: int | None = None
    # Which of a peer's forms was the fastest, and what else a reader should know of it.
    note: str = ""
    # The median seconds of each turn.
    turns: list[float] = field(default_factory=list)


@dataclass
class Row:
    ours: Figures | None = None
    peers: dict[str, Figures] = field(default_factory=dict)
    # Why a peer has no figures, by its name.
    absent: dict[str, str] = field(default_factory=dict)
    # The Python calls and the kernel launches in one of our calls.
    counts: list[int] | None = None
    grown: Figures | None = None
    # Our call as another checkout makes it.
    baseline: Figures | None = None
    # The BLAS libraries that the contenders had loaded, by package.
    blas: dict[str, str] = field(default_factory=dict)
    # The seconds that the machine's measured rates allow for the work.
    floor: float | None = None
    # Why our call did not run, or was wrong. The row is then not published.
    failure: str | None = None

    def rival(self, workload):
        """The name of the peer that the target is set against, if that ran."""
        if workload.against is not None:
            return workload.against if workload.against in self.peers else None
        return self.fastest()

    def fastest(self):
        return min(self.peers, key=lambda name: self.peers[name].seconds, default=None)

    def lead(self, workload):
        """Our speed as a multiple of the fastest other library's, whichever the target names."""
        if workload.peers_are_ours or not self.peers:
            return None
        return self.peers[self.fastest()].seconds / self.ours.seconds

    def ratio(self, workload):
        rival = self.rival(workload)
        return self.peers[rival].seconds / self.ours.seconds if rival and self.ours else None

    def gain(self):
        """Our speed as a multiple of the baseline's."""
        return self.baseline.seconds / self.ours.seconds

    def regressed(self):
        """Whether we are slower than the baseline beyond noise: clearly, and in every turn."""
        return self.gain() < 1 - NOISE and min(self.ours.turns) > max(self.baseline.turns)

    def share(self):
        return self.floor / self.ours.seconds if self.floor and self.ours else None

    def met(self, workload):
        """Whether every target is met. None if there is none, or nothing to judge it by."""
        if self.ours is None:
            return None
        goals = [
            (workload.target, self.ratio(workload)),
            (workload.target_share, self.share()),
            (workload.target_seconds and self.ours.seconds, workload.target_seconds),
        ]
        if workload.target_slowdown:
            (factor, extra), alone = workload.target_slowdown, self.peers.get(ALONE)
            goals.append((self.ours.seconds, alone and factor * alone.seconds + extra))
        if workload.target_counts and self.counts:
            goals += zip(self.counts, workload.target_counts, strict=True)
        goals = [(low, high) for low, high in goals if low is not None]
        if not goals or any(high is None for _, high in goals):
            return None
        return all(low <= high for low, high in goals)

    @classmethod
    def from_json(cls, fields):
        row = cls(**fields)
        row.peers = {name: Figures(**figures) for name, figures in row.peers.items()}
        for name in ("ours", "grown", "baseline"):
            setattr(row, name, fields[name] and Figures(**fields[name]))
        return row


@dataclass
class Results:
    # The fields of the machine's `floors.Rates`.
    rates: dict = field(default_factory=dict)
    rows: dict[str, Row] = field(default_factory=dict)

    @classmethod
    def load(cls, path):
        if not path.exists():
            return cls()
        saved = json.loads(path.read_text())
        return cls(saved["rates"], {key: Row.from_json(row) for key, row in saved["rows"].items()})

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".partial")
        unfinished.write_text(json.dumps(asdict(self), indent=1))
        unfinished.replace(path)
