"""A plan: what an op will need and give, known from shapes alone, and how to run it."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeAlias, TypeVar

from tensorwire_server.core.backend import Backend
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Spec

Outputs: TypeAlias = Mapping[str, Array]
Smaller: TypeAlias = Callable[[], "Plan"] | None
Member = TypeVar("Member")

# On a machine with many cores, an op uses fewer of them rather than more scratch than this.
MAX_THREAD_SCRATCH = 160 << 20
# Taking `Plan.smaller` up to this many times costs less time than losing a thread does.
CHEAP_SHRINKS = 2


@dataclass(frozen=True)
class Sharing(Generic[Member]):
    """Lets concurrent calls of one op, on the same stored tensors, run as a single pass."""

    # Only calls with equal keys share a pass.
    key: Hashable
    # What this call brings to the pass.
    member: Member
    # Gives each member's outputs on the host, within the sum of their plans' scratch.
    run: Callable[[Context, Sequence[Member]], Sequence[Mapping[str, Any]]]


@dataclass(frozen=True)
class Plan:
    """One call of an op, for any back end. Sizes are upper bounds, in bytes."""

    # By the name of the response's field. Where values decide a length, its largest.
    outputs: Mapping[str, Spec]
    # Checks the operands' values, then computes.
    run: Callable[[Context], Mapping[str, Any]]
    # Memory beyond the operands and outputs on any back end, such as converted operands.
    scratch: int = 0
    # More of it, for each thread on the CPU, or once on a GPU.
    thread_scratch: int = 0
    gpu_scratch: int = 0
    sharing: Sharing[Any] | None = None
    # An operand that the op reads through its parts, wherever those lie. Any other is brought
    # into memory whole.
    corpus: Operand | None = None
    # The outputs whose length the values decide.
    bounded: Collection[str] = ()
    # Whether the outputs are made a block at a time as they are sent, and so are never whole.
    streams: bool = False
    # Whether it works on the host, on one thread, whatever the back end is.
    on_host: bool = False
    max_threads: int | None = None
    # The same call with smaller tiles, for when memory is short.
    smaller: Smaller = None
    # By back end, the memory to leave for an attachment that is worth more than tiles and threads.
    spare: Mapping[str, int] = field(default_factory=dict)

    @property
    def output_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.outputs.values())

    def threads_on(self, backend: Backend) -> int:
        affordable = MAX_THREAD_SCRATCH // max(self.thread_scratch, 1)
        return max(1, min(self.max_threads or backend.threads.count, affordable))

    def scratch_on(self, backend: Backend) -> int:
        if backend.device_memory is not None:
            return self.scratch + self.gpu_scratch
        return self.scratch + self.thread_scratch * self.threads_on(backend)

    def fitted(self, backend: Backend, room: int) -> "Plan":
        """With smaller tiles and fewer threads, until its scratch fits or neither is left."""
        if spare := self.spare.get(backend.name):
            sparing = self._fitted(backend, room - spare)
            if sparing.scratch_on(backend) <= room - spare:
                return sparing
        return self._fitted(backend, room)

    def _fitted(self, backend: Backend, room: int) -> "Plan":
        plan, shrunk = self, 0
        while plan.scratch_on(backend) > room:
            threads = plan.threads_on(backend) if plan.thread_scratch else 1
            if plan.smaller is not None and (shrunk < CHEAP_SHRINKS or threads == 1):
                plan, shrunk = plan.smaller(), shrunk + 1
            elif threads > 1:
                plan = replace(plan, max_threads=threads - 1)
            else:
                break
        return plan
