"""Turns a call on a collection into plain steps on its two tensors.

A search is three: match, search and fetch. A write is one that makes its entries, and the store's
own appends of those.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tensorwire.call import ALL, Arguments, Call, Input, Output, Step, Stored
from tensorwire.errors import InvalidArgumentError
from tensorwire_server.collection import compaction, reads, searches, vectors, writes
from tensorwire_server.collection.names import LOG, VECTORS
from tensorwire_server.collection.state import State, look_up
from tensorwire_server.collection.where import EVERY_ROW
from tensorwire_server.ops import registry
from tensorwire_server.store.snapshot import Snapshot


def expand(call: Call, snapshot: Snapshot) -> Call:
    arguments = dict(call.steps[0].arguments)
    steps = _Steps(call, arguments.pop("collection"), snapshot)
    registry.call(_EXPANSIONS[call.name], {"steps": steps, **arguments})
    return Call(call.name, tuple(steps.steps), steps.inputs, tuple(steps.wanted), call.owns_arrays)


class _StepList:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.wanted: list[Output] = []

    def add(self, op: str | Callable[..., Any], *wanted: str, **arguments: Any) -> int:
        """Adds a step, of which the caller gets the ``wanted`` outputs, and gives its number."""
        number, given = len(self.steps), [pair for pair in arguments.items() if pair[1] is not None]
        self.steps.append(Step(op if isinstance(op, str) else op.__name__, Arguments(given)))
        self.wanted += [Output(number, name) for name in wanted]
        return number

    def reinterpreted(self, given: Input, dtype: str | None) -> Input | Output:
        if dtype is None:
            return given
        return Output(self.add(vectors.reinterpret, x=given, dtype=dtype), "result")


class _Steps(_StepList):
    """The call that is being built. The collection's state goes in as one more input."""

    def __init__(self, call: Call, name: str, snapshot: Snapshot) -> None:
        self.name, self.snapshot = name, snapshot
        self.steps, self.inputs, self.wanted = [], call.inputs.copy(), []

    def state(self) -> State:
        return look_up(self.name, self.snapshot)

    def input(self, value: Any) -> Input:
        self.inputs.append(value)
        return Input(len(self.inputs) - 1)

    def value(self, given: Input) -> Any:
        """For a stored tensor, its part."""
        value = self.inputs[given.number]
        return self.snapshot.get(value.name).part if isinstance(value, Stored) else value

    def corpus(self) -> Input:
        return self.input(Stored(self.name + VECTORS))

    def append(self, ending: str, values: Input | Output, persistent: bool | None = None) -> None:
        self.add("append", name=self.name + ending, values=values, persistent=persistent)

    def type_for_bits(self, state: State, given: Input) -> str | None:
        """The collection's type, if ``given`` is packed bits in the type of the other sign."""
        dtype = state.vectors.dtype
        differs = vectors.differ_in_sign_only(state.metric, self.value(given).dtype, dtype)
        return dtype.name if differs else None

    def row_bytes(self, rows: Input | None) -> int:
        return 0 if rows is None else int(self.value(rows).nbytes)


def create_collection(steps: _Steps, **settings: Any) -> None:
    with steps.snapshot.store.lock:
        exists = any(steps.snapshot.find(steps.name + ending) for ending in (LOG, VECTORS))
    state = steps.state() if exists else None
    made = registry.call(writes.new_tensors, {"state": state, **settings})
    for ending, values in zip((LOG, VECTORS), made, strict=True):
        steps.append(ending, steps.input(values), settings.get("persistent"))


def delete_collection(steps: _Steps) -> None:
    for ending in (LOG, VECTORS):
        steps.add("delete", name=steps.name + ending)


def describe_collection(steps: _Steps) -> None:
    steps.add("stat", ALL, outputs=steps.input(SimpleNamespace(info=steps.state().describe())))


def count_rows(steps: _Steps, where: Input | None = None) -> None:
    state = steps.input(steps.state())
    steps.add(reads.count_matches, ALL, state=state, corpus=steps.corpus(), where=where)


def get_rows(
    steps: _Steps,
    ids: Input | None = None,
    fields: tuple[str, ...] = (),
    all_fields: bool = False,
    **others: Any,
) -> None:
    state = steps.state()
    steps.add(
        reads.read_rows,
        ALL,
        state=steps.input(state),
        corpus=steps.corpus(),
        fields=steps.input(state.wanted(fields, all_fields)),
        ids=ids,
        id_bytes=steps.row_bytes(ids),
        **others,
    )


def search_rows(steps: _Steps, k: int, **others: Any) -> None:
    _search(steps, "knn", {"k": k}, **others)


def radius_search_rows(
    steps: _Steps, radius: float = 0.0, max_neighbors: int | None = None, **others: Any
) -> None:
    _search(steps, "radius_search", {"radius": radius, "max_neighbors": max_neighbors}, **others)


def _search(
    steps: _Steps,
    op: str,
    limits: dict[str, Any],
    queries: Input | None = None,
    where: Input | None = None,
    fields: tuple[str, ...] = (),
    all_fields: bool = False,
) -> None:
    now = steps.state()
    first = len(steps.inputs)
    steps.inputs += now, Stored(now.name + VECTORS), now.wanted(fields, all_fields)
    masks = where is not None or now.ledger.count < now.ledger.slots
    bits = None if queries is None else steps.type_for_bits(now, queries)
    distance = now.ledger.distance
    made = _search_steps(
        op, first, queries, where, masks, bits, metric=distance.metric, p=distance.p, **limits
    )
    steps.steps, steps.wanted = made.steps, made.wanted


@functools.lru_cache(maxsize=256)  # Listing them would be a sixth of a small search.
def _search_steps(
    op: str,
    first_input: int,
    queries: Input | None,
    where: Input | None,
    masks: bool,
    bits: str | None,
    **settings: Any,
) -> _StepList:
    """The inputs from ``first_input`` on are the state, the vectors and the fields' names."""
    steps = _StepList()
    state, corpus, names = map(Input, range(first_input, first_input + 3))
    results = ("distances",) if op == "knn" else ("distances", "offsets")
    match = steps.add(
        searches.match, state=state, corpus=corpus, queries=queries, where=where, masks=masks
    )
    mask = Output(match, "mask") if masks else None
    if queries is not None:
        rows = steps.reinterpreted(queries, bits)
        found = steps.add(op, *results, corpus=corpus, queries=rows, mask=mask, **settings)
        steps.add(searches.fetch, ALL, state=state, fields=names, indices=Output(found, "indices"))
        return steps
    searched: Input | Output = corpus
    slots = None
    if mask is not None:
        narrowed = steps.add(searches.narrow, corpus=corpus, mask=mask)
        searched, mask, slots = (Output(narrowed, name) for name in ("corpus", "mask", "slots"))
    found = steps.add(op, corpus=searched, mask=mask, **settings)
    outputs = {name: Output(found, name) for name in (*results, "indices")}
    steps.add(searches.fetch_own, ALL, state=state, fields=names, mask=mask, slots=slots, **outputs)
    return steps


def upsert_rows(steps: _Steps, rows: Input, vectors: Input) -> None:
    state = steps.state()
    made = steps.add(
        writes.upsert_entries,
        state=steps.input(state),
        rows=rows,
        row_bytes=steps.row_bytes(rows),
        vectors=vectors,
        dim=state.dim,
        collection=state.name,
    )
    steps.append(LOG, Output(made, "log"))
    steps.append(VECTORS, steps.reinterpreted(vectors, steps.type_for_bits(state, vectors)))


def update_rows(steps: _Steps, rows: Input) -> None:
    state = steps.input(steps.state())
    made = steps.add(writes.update_entries, state=state, rows=rows, row_bytes=steps.row_bytes(rows))
    steps.append(LOG, Output(made, "log"))


def delete_rows(steps: _Steps, ids: Input | None = None, where: Input | None = None) -> None:
    state = steps.state()
    condition = (EVERY_ROW if where is None else steps.value(where)).condition
    # An empty filter is more likely a program's mistake than a wish to lose every row.
    if ids is None and (condition is None or condition.settled()):
        raise InvalidArgumentError("ids or a where with a condition is required")
    made = steps.add(
        writes.delete_entries,
        "count",
        state=steps.input(state),
        corpus=steps.corpus(),
        ids=ids,
        id_bytes=steps.row_bytes(ids),
        where=where,
    )
    steps.append(LOG, Output(made, "log"))


def compact(steps: _Steps, drops_dead: bool) -> None:
    state = steps.state()
    sizes = compaction.sizes(state, drops_dead)
    made = steps.add(compaction.new_log, state=steps.input(state), drops_dead=drops_dead, **sizes)
    steps.add("put", name=steps.name + LOG, tensor=Output(made, "log"))
    if drops_dead:
        name = steps.name + VECTORS
        steps.add("keep", name=name, tensor=steps.corpus(), rows=Output(made, "slots"))


_EXPANSIONS: dict[str, Callable[..., None]] = {
    expansion.__name__: expansion
    for expansion in (
        *(create_collection, delete_collection, describe_collection, count_rows, get_rows),
        *(search_rows, radius_search_rows, upsert_rows, update_rows, delete_rows, compact),
    )
}
