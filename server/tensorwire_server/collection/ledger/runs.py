"""A map from integers to integers that grows without disturbing those who read it."""

from dataclasses import dataclass

import numpy as np

from tensorwire_server.core.spec import Array


@dataclass(frozen=True)
class Runs:
    """Sorted runs, each over twice as long as the next. So there are few to search, and a pair
    is merged only a few times in its life. A key may have several values."""

    runs: tuple[tuple[Array, Array], ...] = ()

    def with_pairs(self, keys: Array, values: Array) -> "Runs":
        runs = list(self.runs)
        while runs and len(runs[-1][0]) <= 2 * len(keys):
            earlier_keys, earlier_values = runs.pop()
            keys = np.concatenate([earlier_keys, keys])
            values = np.concatenate([earlier_values, values])
        order = np.argsort(keys, kind="stable")
        return Runs((*runs, (keys[order], values[order])))

    def find(self, wanted: Array) -> tuple[Array, Array]:
        """For each pair with a wanted key: that key's place in ``wanted``, and the value."""
        places, found = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for keys, values in self.runs:
            first = keys.searchsorted(wanted)
            counts = keys.searchsorted(wanted, "right") - first
            if total := int(counts.sum()):
                places.append(np.repeat(np.arange(len(wanted)), counts))
                skipped = np.repeat(first - (counts.cumsum() - counts), counts)
                found.append(values[np.arange(total) + skipped])
        return np.concatenate(places), np.concatenate(found)

    def renumbered(self, kept: Array, numbers: Array) -> "Runs":
        """With the pairs whose values are flagged as ``kept``, and new ``numbers`` for those."""
        runs = [(keys, values, kept[values]) for keys, values in self.runs]
        return Runs(tuple((keys[stay], numbers[values[stay]]) for keys, values, stay in runs))
