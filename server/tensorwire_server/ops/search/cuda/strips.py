"""Rows on the device: a strip is those that are there at once, and a stage those of a launch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tensorwire_server.backends.cuda.kernel import blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import Part
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.cuda.source import TILE_ROWS
from tensorwire_server.ops.search.sizes import Sizes


class Strip(NamedTuple):
    """Rows of a corpus from number ``first`` on, or else the rows ``numbers``."""

    # (N, M), or (B, N, M) for a batch.
    rows: Array
    first: int = 0
    # Sorted, and on the host. They have all passed the filter.
    numbers: Array | None = None
    # In a batch, on the device: how many rows of each matrix count.
    lengths: Array | None = None

    @property
    def length(self) -> int:
        return int(self.rows.shape[-2])


class Stage(NamedTuple):
    """``Stage`` of stage.cuh: some of the tiles of ``rows`` rows, in a shuffled order."""

    rows: int
    first_tile: int
    tiles: int
    step: int

    def row_at(self, places: Array) -> Array:
        """The rows that host ``places`` in its marks stand for. Some may be past the last."""
        tiles, within = divmod(places, TILE_ROWS)
        starts = (self.first_tile + tiles) * self.step % blocks(self.rows, TILE_ROWS) * TILE_ROWS
        rows: Array = starts + within
        return rows


def stages(rows: int, first: int, growth: int, most: int) -> Iterator[Stage]:
    """The first has ``first`` rows, each other ``growth`` times those before, up to ``most``."""
    total = blocks(rows, TILE_ROWS)
    # Steps of the golden ratio spread any run of tiles evenly over the rows.
    step = max(round(total * (math.sqrt(5) - 1) / 2), 1)
    while math.gcd(step, total) > 1:
        step += 1
    done, size = 0, blocks(first, TILE_ROWS) or 1
    while done < total:
        size = min(size, max(most // TILE_ROWS, 1), total - done)
        yield Stage(rows, done, size, step)
        done += size
        size = growth * done


def strip_rows(sizes: Sizes, row_bytes: int) -> int:
    """The rows to take at a time, where they have to be uploaded or converted."""
    return sizes.part_rows(blocks(row_bytes, 2))


def consecutive(
    ctx: Context, part: Part, loaded: Array | None, rows: slice, size: int
) -> Iterator[Strip]:
    """The ``rows``, ``size`` at a time, uploaded unless they are ``loaded``."""
    for tile in ctx.tiles(rows.stop - rows.start, size):
        cut = slice(rows.start + tile.start, rows.start + tile.stop)
        yield Strip(
            ctx.backend.to_device(part.read(cut)) if loaded is None else loaded[cut], cut.start
        )


def gathered(ctx: Context, part: Part, numbers: Array, size: int) -> Iterator[Strip]:
    """Only the rows ``numbers``, from the host."""
    for cut in ctx.tiles(len(numbers), size):
        yield Strip(ctx.backend.to_device(part.read(numbers[cut])), numbers=numbers[cut])
