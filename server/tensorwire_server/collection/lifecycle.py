"""The calls on a collection as a whole: creating, renaming, compacting and deleting it."""

import time
from contextlib import closing, suppress

import numpy as np

from tensorwire.collection.limits import MAX_DIM
from tensorwire.errors import FailedPreconditionError, InvalidArgumentError, TensorwireError
from tensorwire_server.collection import writes
from tensorwire_server.collection.batch import Batch, append
from tensorwire_server.collection.compactor import Compactor
from tensorwire_server.collection.ledger import entries
from tensorwire_server.collection.ledger.ledger import Ledger
from tensorwire_server.collection.names import LOG, VECTORS, tensors_of
from tensorwire_server.collection.state import State, current
from tensorwire_server.collection.vectors import default_dtype
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import HostPart
from tensorwire_server.core.spec import Spec
from tensorwire_server.ops.search.plans import knn
from tensorwire_server.store.store import Store
from tensorwire_server.store.transaction import Transaction


def create_collection(
    ctx: Context,
    compactor: Compactor,
    collection: str,
    dim: int = 0,
    metric: str = "minkowski",
    p: float | None = None,
    dtype: str | None = None,
    persistent: bool | None = None,
    exist_ok: bool = False,
    fields: tuple[tuple[str, str], ...] = (),
) -> None:
    if not 1 <= dim <= MAX_DIM:
        raise InvalidArgumentError(f"dim must be from 1 to {MAX_DIM:,}, got {dim}")
    store, names = compactor.store, tensors_of(collection)
    distance, cancellation = entries.Distance(metric, p), ctx.gate.cancellation
    with closing(Transaction(store)) as transaction:
        transaction.take_turn(names, cancellation, creates=names)
        if _exists(store, collection):
            state = current(store, collection)
            if not exist_ok:
                raise FailedPreconditionError(f"the collection {collection!r} exists already")
            _check_same(state, dim, distance, dtype, persistent)
            batch = Batch(state, state)
        else:
            vectors = np.empty((0, dim), dtype or default_dtype(metric, dim))
            knn(Operand(vectors.shape, vectors.dtype), 1, metric=metric, p=p)  # Or it refuses.
            persistent = store.has_folder if persistent is None else persistent
            version = append(ctx, transaction, collection + VECTORS, HostPart(vectors), persistent)
            append(ctx, transaction, collection + LOG, HostPart(np.empty(0, np.uint8)), persistent)
            ledger = Ledger(distance, store.budgets[0])
            ledger.commit = entries.Commit(_first_number(), version, None)
            state = State(collection, ledger, Spec((0, dim), vectors.dtype), persistent, version)
            (batch := Batch(state, state)).add([entries.header(distance)])
        writes.declare_fields(ctx, batch, fields)
        if batch.entries:
            batch.stage(ctx, transaction)
            transaction.commit(cancellation)


def delete_collection(ctx: Context, compactor: Compactor, collection: str) -> None:
    with closing(Transaction(compactor.store)) as transaction:
        transaction.take_turn(tensors_of(collection), ctx.gate.cancellation)
        for name in tensors_of(collection):
            transaction.remove(name)
        transaction.commit(ctx.gate.cancellation)


def rename_collection(
    ctx: Context, compactor: Compactor, collection: str, new_name: str, replace: bool = False
) -> None:
    store, cancellation = compactor.store, ctx.gate.cancellation
    with closing(Transaction(store)) as transaction:
        transaction.take_turn([*tensors_of(collection), *tensors_of(new_name)], cancellation)
        state = current(store, collection)
        if _exists(store, new_name) and not replace:
            raise FailedPreconditionError(
                f"the collection {new_name!r} exists already; pass replace to delete it"
            )
        if new_name == collection:
            return
        # First a commit that changes only the number, to one that the new name has never had.
        number = max(_first_number(), state.ledger.commit.number)
        with suppress(TensorwireError):
            number = max(number, current(store, new_name).ledger.commit.number)
        Batch(state, state).stage(ctx, transaction, number + 1)
        transaction.commit(cancellation, frees_space=True)
        for old, new in zip(tensors_of(collection), tensors_of(new_name), strict=True):
            transaction.rename(old, new)
        transaction.commit(cancellation, frees_space=True)


def compact_collection(ctx: Context, compactor: Compactor, collection: str) -> None:
    compactor.upkeep.compact(collection, ctx.gate.cancellation)


def _first_number() -> int:
    """Past all that an earlier collection of the name had, as no commit takes a microsecond."""
    return time.time_ns() // 1000


def _exists(store: Store, collection: str) -> bool:
    return any(name in store.versions or name in store.unusable for name in tensors_of(collection))


def _check_same(
    state: State, dim: int, distance: entries.Distance, dtype: str | None, persistent: bool | None
) -> None:
    has = state.describe()
    for name, own, asked in (
        ("dim", has.dim, dim),
        ("metric", has.metric, distance.metric),
        ("p", 2.0 if has.p is None else has.p, 2.0 if distance.p is None else distance.p),
        ("dtype", has.dtype, np.dtype(dtype or has.dtype)),
        ("persistent", has.persistent, has.persistent if persistent is None else persistent),
    ):
        if own != asked:
            raise FailedPreconditionError(
                f"the collection {has.name!r} exists with {name} {own}, and not {asked}"
            )
