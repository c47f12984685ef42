"""The path of every call: prepare, reserve, take a snapshot, run, commit."""

import time
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tensorwire.arguments import Number
from tensorwire.call import WRITES, Call, Result, Stored
from tensorwire.errors import ResourceExhaustedError, TensorwireError
from tensorwire_server.collection.compactor import Compactor
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.caller import Caller
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.core.context import Context
from tensorwire_server.core.gate import Gate
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import HostPart, Location, Part
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.engine import expansion, permissions
from tensorwire_server.engine.admission import SMALL_SHARE, Admission, Reservation
from tensorwire_server.engine.builder import Builder
from tensorwire_server.engine.program import Grant, Program, ProgramCache
from tensorwire_server.engine.reads import Blocks
from tensorwire_server.engine.runner import Runner
from tensorwire_server.engine.scheduler import Scheduler
from tensorwire_server.engine.sharing import SharedPasses
from tensorwire_server.store.parts import Uploaded
from tensorwire_server.store.snapshot import Snapshot
from tensorwire_server.store.store import Store, in_flight_bytes
from tensorwire_server.store.transaction import Transaction
from tensorwire_server.store.writes import Write

_NOTHING = np.dtype(np.uint8)
_HOST = Location.HOST
_UNPLANNED: Any = None


@dataclass
class Resources:
    """What the calls of one engine share."""

    backend: Backend
    store: Store
    admission: Admission
    scheduler: Scheduler
    compactor: Compactor
    builder: Builder
    passes: SharedPasses = field(default_factory=SharedPasses)
    programs: ProgramCache = field(default_factory=ProgramCache)


class Execution:
    """One call. Go through its public methods in order, and `close` it however it ends.

    A front that streams gives an `Operand` for each input that is still to come. It receives
    those after `reserve`, and puts the arrays in their places among the call's inputs.
    """

    # The seconds spent waiting for memory, and running the steps.
    queued = computing = 0.0
    # A lone write whose sent tensor goes straight to a file, and so may have any size.
    spooled: Write | None = None
    # That tensor as it was given: an array, or an `Operand` if it is still to come.
    _unspooled: Array | Operand | None = None
    _snapshot: Snapshot | None = None
    _transaction: Transaction | None = None
    _reservation: Reservation | None = None
    # Whether the inputs or the stored tensors may have changed since the call was planned.
    _outdated = False
    _program: Program = _UNPLANNED
    _grant: Grant
    _values: list[Any]

    def __init__(
        self, resources: Resources, call: Call, caller: Caller, cancellation: Cancellation
    ) -> None:
        self._resources, self._asked = resources, call
        self._caller, self._cancellation = caller, cancellation

    def prepare(self) -> list[Spec]:
        """Plans the call, or refuses it. Gives the specs of its results, as far as shapes tell."""
        call = self._asked
        if permissions.check(call, self._caller):
            self._snapshot = Snapshot(self._resources.store)
        if call.name in ("put", "append"):
            self._consider_spooling()
        try:
            self._plan()
        except ResourceExhaustedError:
            if not self._could_fit():
                raise
            self._resources.compactor.with_room(self._plan_anew, self._cancellation)
        return self._program.results

    def reserve(self) -> None:
        """Claims all the memory that the call will need, after a wait if others hold it."""
        admission = self._resources.admission
        self._reservation = Reservation(admission.budgets, self._grant.needs, self._cancellation)
        admitted = not admission.queue and self._reservation.try_claim()
        if self._outdated or not admitted:
            self._outdated, self._values = True, []
            if self._snapshot:
                self._snapshot.forget()
        if not admitted:
            start = time.perf_counter()
            try:
                admission.admit(self._reservation)
            finally:
                self.queued = time.perf_counter() - start

    def spool(self, pieces: Iterable[bytes | memoryview]) -> None:
        """Takes the little-endian bytes of the `spooled` write's tensor."""
        assert self._transaction is not None
        assert self.spooled is not None
        assert self.spooled.source is not None
        source = self.spooled.source
        spec = Spec(source.shape, source.dtype)
        begin = partial(self._transaction.draft, self.spooled.name, spec)
        draft = self._resources.compactor.with_room(begin, self._cancellation)
        for piece in pieces:
            self._cancellation.check()
            draft.write(piece)
        draft.finish()
        self._asked.inputs[source.slot] = Uploaded(draft)

    def run(self) -> Result:
        """Takes the snapshot, and runs the steps. Their writes are staged, and not yet seen."""
        assert self._reservation is not None
        resources, claims = self._resources, self._reservation.claims
        if isinstance(self._unspooled, np.ndarray):
            self.spool(_pieces(self._unspooled))
        if self._transaction:
            self._transaction.begin(self._program.writes, self._cancellation)
        elif self._asked.name in WRITES:  # One to a collection, which commits as it runs.
            permissions.log_deletes(self._asked, self._caller)
        changed = self._snapshot is not None and self._snapshot.take(self._cancellation)
        if changed or self._outdated or self._transaction:
            self._plan()
            # Having been let in, it makes do with less rather than be refused.
            if not all(map(Claim.try_resize, claims, self._grant.needs)):
                self._grant = self._program.least(self._transaction)
                for claim, need in zip(claims, self._grant.needs, strict=True):
                    # No client repeats a write, so one is not refused for want of a little.
                    is_little = need - claim.nbytes <= SMALL_SHARE * claim.budget.limit
                    if is_little and self._asked.writes:
                        claim.budget.check_possible(need)
                        claim.insist(need)
                    else:
                        claim.resize(need)
        values = self._values
        for slot, value in enumerate(values):
            if isinstance(value, np.ndarray):
                # See `Operand.host`. Most arrays are so already, and are not copied.
                if type(value) is not np.ndarray or not (
                    value.flags.carray and value.dtype.isnative
                ):
                    value = np.require(value, value.dtype.newbyteorder("="), ("C", "A", "W", "E"))
                values[slot] = HostPart(value)
        values += [None] * (self._program.slots - len(values))
        if self._asked.owns_arrays:  # So that each is freed after its last use.
            self._asked.inputs.clear()
        ctx = Context(
            resources.backend, 1, values, claims, Gate(self._cancellation), resources.builder.defer
        )
        runner = Runner(ctx, claims, self._transaction, resources.scheduler, resources.passes)
        start = time.perf_counter()
        try:
            return runner.run(self._program, self._grant)
        finally:
            self.computing = time.perf_counter() - start
            values.clear()

    def commit(self) -> None:
        """Makes all the writes durable and then visible, or none."""
        if self._transaction and self._snapshot:
            permissions.log_deletes(self._asked, self._caller)
            attempt = partial(self._transaction.commit, self._cancellation, self._snapshot)
            self._resources.compactor.with_room(attempt, self._cancellation)
            self._transaction.close()

    def keep_only(self, result: Result) -> None:
        """For a front that sends slowly: lets go of all but what it has yet to send."""
        assert self._reservation is not None
        outputs = [value for each in result for value in each.values()]
        if not any(isinstance(value, Blocks) for value in outputs):
            if self._snapshot:
                self._snapshot.release()
            size = sum([getattr(value, "nbytes", 0) for value in outputs])
            needs = size + in_flight_bytes(size), 0
            for claim, nbytes in zip(self._reservation.claims, needs, strict=False):
                claim.try_resize(nbytes)

    def close(self) -> None:
        self._values = []
        try:
            if self._snapshot:
                self._snapshot.release()
            if self._transaction:
                self._transaction.close()
        finally:
            if self._reservation:
                self._resources.admission.release(self._reservation)

    def _plan(self) -> None:
        """Finds the call's program and its grant, for the versions that the snapshot has."""
        resources = self._resources
        key, program, is_new = self._find_program()
        if program.writes and self._transaction is None:
            self._transaction = Transaction(resources.store)
        self._program = program
        self._grant = program.grant(resources.admission.budgets, self._transaction)
        if is_new:  # Only now, so that a call that is refused leaves nothing in the cache.
            program.check_addressable()
            resources.programs.put(key, program)

    def _could_fit(self) -> bool:
        """Whether a call that was refused would have its memory if collections gave some up."""
        compactor, budget = self._resources.compactor, self._resources.admission.budgets[0]
        if self._program is _UNPLANNED or not compactor.has_collections:
            return False
        stored = max(budget.stored - compactor.upkeep.reclaimable_bytes(), 0)
        return self._program.least(self._transaction).needs[0] <= budget.limit - stored

    def _plan_anew(self) -> None:
        if self._transaction:
            self._transaction = Transaction(self._resources.store)
        try:
            self._plan()
        except ResourceExhaustedError:
            self._values = []  # They would keep what is about to be freed.
            if self._snapshot:
                self._snapshot.release()
            raise

    def _find_program(self) -> tuple[Hashable, Program, bool]:
        """Its key, the program, and whether that is new. It also looks up the inputs' values."""
        resources, call = self._resources, self._asked
        if self._snapshot:
            call = expansion.expand(
                call, self._snapshot, self._caller, resources.backend, resources.compactor
            )
        self._values = values = call.inputs.copy()
        specs: list[Hashable] = []
        for slot, value in enumerate(values):
            if isinstance(value, np.ndarray):
                specs.append((value.shape, value.dtype, type(value) is Number, _HOST))
            elif isinstance(value, Stored):
                part = values[slot] = self._stored(call, slot)
                # Without its length, so that a plan can outlast an append.
                specs.append((value, len(part.shape), part.shape[1:], part.dtype, part.location))
            elif isinstance(value, Operand | Part):
                specs.append((value.shape, value.dtype, _is_weak(value), value.location))
                self._outdated |= isinstance(value, Operand)
            else:
                specs.append(None)
        key = call.name, call.steps, call.wanted, call.owns_arrays, *specs
        program = resources.programs.get(key)
        if program is not None and (not self._snapshot or program.holds_for(values)):
            return key, program, False
        operands = [*map(_operand, range(len(values)), call.inputs, values)]
        return key, Program(call, operands, resources.backend), True

    def _stored(self, call: Call, slot: int) -> Part:
        assert self._snapshot is not None
        try:
            return self._snapshot.get(call.inputs[slot].name).part
        except TensorwireError as error:
            permissions.name_first_user(error, call, slot)
            raise

    def _consider_spooling(self) -> None:
        """If a lone write's sent tensor is to stay out of memory, plans it as if in a file."""
        (write,) = self._find_program()[1].writes
        transaction = self._transaction = Transaction(self._resources.store)
        if (source := write.source) is None or source.stored is not None:
            return
        transaction.store.check(write)
        if write.spools(transaction.state(write.name), transaction):
            inputs, self.spooled = self._asked.inputs, write
            self._unspooled = inputs[source.slot]
            inputs[source.slot] = replace(source, location=Location.FILE, expendable=False)


def _is_weak(value: object) -> bool:
    return isinstance(value, Number) or (isinstance(value, Operand) and value.weak)


def _operand(slot: int, given: Any, value: Any) -> Operand:
    if not isinstance(value, np.ndarray | Spec):
        return Operand((0,), _NOTHING, slot)
    location = getattr(value, "location", Location.HOST)
    stored = given.name if isinstance(given, Stored) else None
    dtype = value.dtype.newbyteorder("=")
    return Operand(value.shape, dtype, slot, location, stored, _is_weak(value))


def _pieces(matrix: Array) -> Iterator[bytes]:
    rows = Spec(matrix.shape, matrix.dtype).block_rows
    for start in range(0, len(matrix) if matrix.size else 0, rows):
        yield matrix[start : start + rows].astype(matrix.dtype.newbyteorder("<")).tobytes()
