"""Which worker holds which rows. No answer depends on it."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tensorwire_server.core.spec import Spec

# A shard is what moves when workers come and go. One of this size loads in about a second, and
# searching it takes far longer than starting to.
MAX_SHARD_BYTES = 256 << 20
# The slowest worker sets the pace. Past this multiple of an even share, the rows are cut anew,
# which only happens while each worker has a few shards to reload.
MAX_IMBALANCE = 1.25


@dataclass(frozen=True)
class Placement:
    """Shard ``i`` is the rows from ``i * shard_rows`` on, and is held by ``owners[i]``."""

    rows: int = 0
    shard_rows: int = 0
    owners: tuple[str, ...] = ()

    def shards(self) -> dict[str, list[range]]:
        """Each worker's shards. The last of all has room for rows yet to be appended."""
        held: dict[str, list[range]] = {}
        for number, owner in enumerate(self.owners):
            start = number * self.shard_rows
            held.setdefault(owner, []).append(range(start, start + self.shard_rows))
        return held

    def adapted(self, spec: Spec, workers: Collection[str]) -> "Placement":
        """For a tensor that may have grown and workers that may have changed, moving few rows."""
        rows = max(self.rows, spec.shape[0])
        if rows == self.rows and set(self.owners) == set(workers):
            return self
        share = -(-rows // len(workers))
        shards_each = max(-(-Spec((share, spec.shape[1]), spec.dtype).nbytes // MAX_SHARD_BYTES), 1)
        even_rows = -(-share // shards_each)
        if 2 * self.shard_rows > even_rows:
            kept = _dealt(rows, self.shard_rows, sorted(workers), self.owners)
            loads = [
                sum(min(shard.stop, rows) - shard.start for shard in shards)
                for shards in kept.shards().values()
            ]
            balanced = len(loads) == len(workers) and max(loads) <= MAX_IMBALANCE * share
            if balanced or self.shard_rows == even_rows:
                return kept
        return _dealt(rows, even_rows, sorted(workers), ())


def _dealt(rows: int, shard_rows: int, workers: list[str], before: Sequence[str]) -> Placement:
    """Gives each worker as many shards as any other, or one more, and keeps those that it had."""
    count = -(-rows // shard_rows)
    had = Counter(before)
    each, extra = divmod(count, len(workers))
    fullest_first = sorted(workers, key=lambda worker: -had[worker])
    room = Counter({worker: each + (rank < extra) for rank, worker in enumerate(fullest_first)})
    kept = {}
    for number, owner in enumerate(before):
        if room[owner]:
            room[owner] -= 1
            kept[number] = owner
    takers = room.elements()
    return Placement(rows, shard_rows, tuple(kept.get(n) or next(takers) for n in range(count)))
