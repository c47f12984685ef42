"""Turns a call on a collection into steps on its two tensors, and plans the first of them.

Arrow is slow to import, so what needs it is imported when a collection is first used.
"""

from contextlib import suppress
from typing import TYPE_CHECKING

from tensorwire.errors import InvalidArgumentError, TensorwireError
from tensorwire.results import CollectionInfo
from tensorwire_server.collection.answer import ANSWER
from tensorwire_server.core.operand import Operand
from tensorwire_server.engine.steps import Step
from tensorwire_server.ops.plan import Plan
from tensorwire_server.store.names import LOG, VECTORS, check_name, public
from tensorwire_server.store.store import Store
from tensorwire_server.store.transaction import Transaction
from tensorwire_server.store.writes import Append, Delete, Keep, Put, Write

if TYPE_CHECKING:
    from tensorwire_server.collection.state import State


def unfold(steps: list[Step], store: Store) -> None:
    """A write becomes a step that makes its entries, and the store's own writes of those."""
    if not steps or steps[0].collection is None:
        return
    (first,), name = steps, steps[0].collection
    check_name(name, of="collection")
    log, vectors = name + LOG, name + VECTORS
    if first.op == "delete_collection":
        steps[:] = [_step("delete", Delete(name=each)) for each in (log, vectors)]
        return
    first.wanted = {ANSWER}

    def output(of: str) -> Operand:
        return first.passed_on.setdefault(of, Operand.named())

    if first.op == "create_collection":
        persistent = first.fields.get("persistent", store.has_folder)
        for each, values in ((log, output("log")), (vectors, output("vectors"))):
            steps.append(_step("append", Append(name=each, values=values, persistent=persistent)))
        return
    corpus = first.fields["corpus"] = Operand.named(vectors)
    first.operands += [corpus, Operand.named(log)]
    if first.op in ("upsert_rows", "update_rows", "delete_rows"):
        steps.append(_step("append", Append(name=log, values=output("log"))))
    if first.op == "upsert_rows":
        if (sent := first.fields.get("vectors")) is None:
            raise InvalidArgumentError("vectors is required")
        first.operands.remove(sent)
        steps.append(_step("append", Append(name=vectors, values=sent)))
    if first.op == "compact":
        steps.append(_step("put", Put(name=log, tensor=output("log"))))
        if first.fields["drops_dead"]:
            steps.append(_step("put", Keep(name=vectors, tensor=corpus, rows=output("slots"))))


def _step(op: str, write: Write) -> Step:
    operands = [each for each in vars(write).values() if isinstance(each, Operand)]
    return Step(op, operands=operands, write=write)


def plan(step: Step, transaction: Transaction) -> Plan:
    from tensorwire_server.collection import plans

    assert step.collection is not None
    name, store = step.collection, transaction.store
    is_free = not any(name + end in store.versions for end in (LOG, VECTORS))
    if step.op == "create_collection" and is_free:
        return plans.plan(step.op, None, step.fields)
    return plans.plan(step.op, state(name, store, transaction), step.fields)


def describe_all(store: Store) -> list[CollectionInfo]:
    """Like a tensor, a collection that is damaged is left out, and tells its users why."""
    found = []
    for name in sorted(public(each) for each in store.versions if each.endswith(LOG)):
        with suppress(TensorwireError):
            found.append(state(name, store).describe())
    return found


def state(name: str, store: Store, transaction: Transaction | None = None) -> "State":
    """As the snapshot has it, or before that is taken, as it is now."""
    from tensorwire_server.collection.state import State

    snapshot = transaction.snapshot if transaction else {}
    log, vectors = (snapshot.get(name + end) or store.current(name + end) for end in (LOG, VECTORS))
    return State.of(log, vectors)
