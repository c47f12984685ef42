"""A plan: what an op will need and give, known from shapes alone, and how to run it."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeAlias, TypedDict, TypeVar

from tensorwire_server.core.backend import Backend
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Spec

Outputs: TypeAlias = Mapping[str, Array]
Member = TypeVar("Member")

# On a machine with many cores, an op uses fewer of them rather than more scratch than this.
MAX_THREAD_SCRATCH = 160 << 20
# Tiles that are any smaller would spend their time in Python.
TILE_DIVISORS = (1, 2, 4, 8, 16, 32, 64)
# Threads become fewer before tiles are divided by more than this.
SMALLEST_SHARED_TILES = 4


class TileScratch(TypedDict):
    """For each thread on the CPU, and once on a GPU."""

    thread_scratch: int
    gpu_scratch: int


class Scratch(TileScratch):
    """With what any back end needs once."""

    scratch: int


class Workspace(NamedTuple):
    """An amount of scratch, and the threads and tiles that an op runs with in it."""

    nbytes: int
    threads: int
    tile_divisor: int


@dataclass(frozen=True)
class Sharing(Generic[Member]):
    """Lets concurrent calls on the same data run as a single pass."""

    # Only calls with equal keys, and the very same value in each place of `common`, share a pass.
    key: Hashable
    common: tuple[Operand | None, ...]
    member: Member
    # Takes the first call's context, and each call's member and context. Gives each one's outputs
    # on the host, within the sum of their workspaces, or None for one that is to run alone.
    run: Callable[[Context, Sequence[tuple[Member, Context]]], Sequence[Outputs | None]]


@dataclass(frozen=True)
class Plan:
    """An op with its scalar arguments and its operands' specs, for any back end.

    Plans are cached and shared, so ``run`` takes all values from its context, and keeps nothing.
    Sizes are upper bounds, in bytes.
    """

    # By the name of the response's field. Where values decide a length, its largest.
    outputs: Mapping[str, Spec]
    # Checks the operands' values, then computes.
    run: Callable[[Context], Mapping[str, Any]]
    # Memory beyond the operands and outputs on any back end, such as converted operands.
    scratch: int = 0
    # More of it, for each thread on the CPU, or once on a GPU.
    thread_scratch: int = 0
    gpu_scratch: int = 0
    # And more, for an op that divides its tiles by ``ctx.tile_divisor``: a function of that.
    tile_scratch: Callable[[int], TileScratch | Scratch] | None = None
    # By back end, the size of an attachment that is worth more to it than any tiles and threads.
    attachment_bytes: Callable[[Backend], int] | None = None
    sharing: Sharing[Any] | None = None
    # An operand that the op reads wherever it lies. Any other is brought into memory whole.
    reads_in_parts: Operand | None = None
    # The outputs whose length the values decide.
    bounded: Collection[str] = ()
    # Operands whose first axis may have other lengths than planned, as after an append, with the
    # numbers of elements for which the plan still holds.
    tolerates: Mapping[Operand, range] = field(default_factory=dict)
    # Whether the outputs are made a block at a time as they are sent, and so are never whole.
    streams: bool = False
    # Whether it works on the host, on one thread, whatever the back end is.
    on_host: bool = False
    # Whether the NumPy back end gives the same bits, soon enough to stand in for a kernel that is
    # not compiled yet. Such a plan may be begun twice.
    small: bool = False

    @property
    def output_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.outputs.values())

    def workspaces(self, backend: Backend) -> Iterator[Workspace]:
        """From the most that helps to the least that it can run in.

        Threads take turns at the Python around a tile, so with small tiles one is as fast as many.
        """
        on_gpu, most_threads = backend.device_memory is not None, backend.threads.count
        divisors = TILE_DIVISORS if self.tile_scratch else TILE_DIVISORS[:1]
        for divisor in divisors:
            tiles: Mapping[str, Any] = self.tile_scratch(divisor) if self.tile_scratch else {}
            once = self.scratch + tiles.get("scratch", 0)
            each = self.thread_scratch + tiles.get("thread_scratch", 0)
            threads = max(1, min(most_threads, MAX_THREAD_SCRATCH // max(each, 1)))
            if on_gpu:
                once, each = once + self.gpu_scratch + tiles.get("gpu_scratch", 0), 0
            yield Workspace(once + threads * each, threads, divisor)
            if each and divisor in (SMALLEST_SHARED_TILES, divisors[-1]):
                most_threads = 1
                for fewer in range(threads - 1, 0, -1):
                    yield Workspace(once + fewer * each, fewer, divisor)


def with_headroom(rows: int) -> int:
    """The rows to plan for, so that one plan serves a stored tensor through many appends."""
    return rows + rows // 8 + 256
