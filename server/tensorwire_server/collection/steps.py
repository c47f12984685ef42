"""Turns a call on a collection into plain steps on its two tensors.

A search is three: match, search and fetch. A write is one, which commits by itself.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tensorwire.call import ALL, WRITES, Arguments, Call, Input, Output, Step, Stored
from tensorwire.errors import InvalidArgumentError
from tensorwire_server.collection import commits, reads, searches, vectors, writes
from tensorwire_server.collection.compactor import Compactor
from tensorwire_server.collection.ledger.ids import find_scratch
from tensorwire_server.collection.ledger.ledger import SLOT_BYTES, SLOT_SCRATCH
from tensorwire_server.collection.names import VECTORS
from tensorwire_server.collection.ranking import plans as ranking
from tensorwire_server.collection.sent import COPIES
from tensorwire_server.collection.state import State, current, look_up
from tensorwire_server.collection.where import filter_scratch
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import Location
from tensorwire_server.ops import registry
from tensorwire_server.store.snapshot import Snapshot
from tensorwire_server.store.transaction import Transaction
from tensorwire_server.store.writes import Append

_OF_A_PLAIN_SEARCH = {"queries", "where", "fields", "all_fields"}


def expand(call: Call, snapshot: Snapshot, compactor: Compactor) -> Call:
    arguments = dict(call.steps[0].arguments)
    steps = _Steps(call, arguments.pop("collection"), snapshot, compactor)
    if call.name in WRITES:
        snapshot.store.check_writable()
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

    def __init__(self, call: Call, name: str, snapshot: Snapshot, compactor: Compactor) -> None:
        self.name, self.snapshot, self._compactor = name, snapshot, compactor
        self._op = call.name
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

    def current(self) -> State:
        """For a write to plan by. It looks again once it has its turn, and so holds no version."""
        return current(self.snapshot.store, self.name)

    def write(self, scratch: int = 0, stores: int = 0, **arguments: Any) -> None:
        """The function of `writes` that has the call's name."""
        self.add(
            commits.write_rows,
            ALL,
            compactor=self.input(self._compactor),
            collection=self.name,
            write=self._op,
            scratch=_rounded_up(scratch),
            stores=_rounded_up(stores),
            **arguments,
        )

    def change(self, **arguments: Any) -> None:
        """The function of `lifecycle` that has the call's name."""
        given = {"compactor": self.input(self._compactor), "collection": self.name}
        self.add(commits.change_collection, change=self._op, **given, **arguments)

    def type_for_bits(self, state: State, given: Input) -> str | None:
        """The collection's type, if ``given`` is packed bits in the type of the other sign."""
        dtype = state.vectors.dtype
        differs = vectors.differ_in_sign_only(state.metric, self.value(given).dtype, dtype)
        return dtype.name if differs else None

    def row_scratch(self, state: State, rows: Input | None) -> int:
        """To read the rows that a call brings, and to find their ids."""
        if rows is None:
            return 0
        return _rounded_up(COPIES * int(self.value(rows).nbytes) + find_scratch(state.ledger))

    def filter_scratch(self, state: State, where: Input | None, label: str) -> int:
        """For a write to the rows that match. An empty filter is more likely a program's mistake
        than a wish to change every row."""
        if where is None:
            return 0
        if self.value(where).condition.settled():
            raise InvalidArgumentError(label)
        return filter_scratch(state.ledger.slots, True) + SLOT_SCRATCH * state.ledger.count


def _rounded_up(nbytes: int) -> int:
    """So that calls of about one size share a plan. It adds an eighth at most, and never so much
    that a full server would lack the room."""
    step = 1 << min(max(nbytes.bit_length() - 4, 12), 18)
    return -(-nbytes // step) * step


def describe_collection(steps: _Steps) -> None:
    steps.add("stat", ALL, outputs=steps.input(SimpleNamespace(info=steps.state().describe())))


def count_rows(steps: _Steps, where: Input | None = None, **ball: Any) -> None:
    state = steps.state()
    if ball:
        counted = _near(steps, state, "radius_count", where, **ball)
        steps.add(ranking.only_count, ALL, counts=Output(counted, "counts"))
    else:
        given = {"state": steps.input(state), "corpus": steps.corpus(), "where": where}
        steps.add(reads.count_matches, ALL, **given)


def facet_rows(
    steps: _Steps, field: str, limit: int | None = None, where: Input | None = None, **ball: Any
) -> None:
    state, rows = steps.state(), dict[str, Any](where=where)
    if ball:
        rows = {"indices": Output(_near(steps, state, "radius_search", where, **ball), "indices")}
    given = {"state": steps.input(state), "corpus": steps.corpus(), "field": field, "limit": limit}
    steps.add(ranking.count_values, ALL, **given, **rows)


def _near(
    steps: _Steps,
    state: State,
    op: str,
    where: Input | None,
    near: Input | None = None,
    radius: float | None = None,
) -> int:
    """Adds ``op`` for the matching rows around one vector, and gives its number."""
    if near is None or radius is None:
        raise InvalidArgumentError("near and radius must be given together")
    if (shape := steps.value(near).shape) != (state.dim,):
        raise InvalidArgumentError(f"near must be one vector of shape ({state.dim},), got {shape}")
    corpus, distance = steps.corpus(), state.ledger.distance
    masks = where is not None or state.ledger.count < state.ledger.slots
    given = {"state": steps.input(state), "corpus": corpus, "queries": near, "where": where}
    match = steps.add(searches.match, masks=masks, label="near", **given)
    query = steps.reinterpreted(near, steps.type_for_bits(state, near))
    settings = {"radius": radius, "metric": distance.metric, "p": distance.p}
    mask = Output(match, "mask") if masks else None
    return steps.add(op, corpus=corpus, queries=query, mask=mask, **settings)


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
        id_scratch=steps.row_scratch(state, ids),
        **others,
    )


def search_rows(steps: _Steps, k: int, **others: Any) -> None:
    if others.keys() <= _OF_A_PLAIN_SEARCH:
        _search(steps, "knn", {"k": k}, **others)
    else:
        _ranked_search(steps, k, **others)


def _ranked_search(
    steps: _Steps,
    k: int,
    queries: Input | None = None,
    ids: Input | None = None,
    where: Input | None = None,
    fields: tuple[str, ...] = (),
    all_fields: bool = False,
    vectors: bool = False,
    boost: Input | None = None,
    **others: Any,
) -> None:
    now = steps.state()
    options = ranking.Options(k, boost=boost and steps.value(boost), **others)
    options.check(now)
    state, corpus, distance = steps.input(now), steps.corpus(), now.ledger.distance
    rows = None
    if queries is not None:
        if ids is not None:
            raise InvalidArgumentError("ids must be unset beside queries")
        steps.add(searches.match, state=state, corpus=corpus, queries=queries, masks=False)
        rows = steps.reinterpreted(queries, steps.type_for_bits(now, queries))
    found = steps.add(
        ranking.rank,
        *("distances", "scores", "offsets"),
        state=state,
        corpus=corpus,
        options=steps.input(options),
        first_round=options.first_round,
        metric=distance.metric,
        p=distance.p,
        queries=rows,
        ids=ids,
        id_scratch=steps.row_scratch(now, ids),
        where=where,
    )
    steps.add(
        ranking.fetch_ranked,
        ALL,
        state=state,
        fields=steps.input(now.wanted(fields, all_fields)),
        indices=Output(found, "indices"),
        searchers=Output(found, "searchers") if rows is None else None,
        corpus=corpus if vectors else None,
    )


def keyword_search_rows(
    steps: _Steps,
    field: str,
    text: str = "",
    fields: tuple[str, ...] = (),
    all_fields: bool = False,
    **others: Any,
) -> None:
    now = steps.state()
    first = len(steps.inputs)
    steps.inputs += now, Stored(now.name + VECTORS), now.wanted(fields, all_fields), field, text
    made = _keyword_steps(first, **others)
    steps.steps, steps.wanted = made.steps, made.wanted


@functools.lru_cache(maxsize=256)  # As for `_search_steps`.
def _keyword_steps(first_input: int, **settings: Any) -> _StepList:
    steps, names = _StepList(), ("state", "corpus", "fields", "field", "text")
    inputs = {name: Input(number) for number, name in enumerate(names, first_input)}
    steps.add(ranking.search_keywords, ALL, **inputs, **settings)
    return steps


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


def find_duplicate_rows(steps: _Steps, radius: float = 0.0, where: Input | None = None) -> None:
    now = steps.state()
    state, corpus, distance = steps.input(now), steps.corpus(), now.ledger.distance
    mask = None
    if where is not None or now.ledger.count < now.ledger.slots:
        match = steps.add(searches.match, state=state, corpus=corpus, where=where, masks=True)
        mask = Output(match, "mask")
    settings = {"radius": radius, "metric": distance.metric, "p": distance.p}
    found = steps.add("find_duplicates", "distances", x=corpus, mask=mask, **settings)
    slots = {name: Output(found, name) for name in ("rows", "originals")}
    steps.add(searches.fetch_duplicates, ALL, state=state, **slots)


def upsert_rows(
    steps: _Steps, rows: Input, vectors: Input, replace_where: Input | None = None
) -> None:
    state, given = steps.current(), steps.value(vectors)
    added = state.vectors.with_rows(writes.count_vectors(state, given))
    scratch = steps.row_scratch(state, rows) + 2 * SLOT_BYTES * added.shape[0]
    scratch += steps.filter_scratch(state, replace_where, "replace_where must have a condition")
    # The store knows whether the vectors stay in memory, and whether they have to move there.
    values = Operand(added.shape, given.dtype, location=Location.FILE)
    transaction, name = Transaction(steps.snapshot.store), steps.name + VECTORS
    _, stores = transaction.plan(Append(name=name, values=values), transaction.state(name), 0)
    steps.write(scratch, stores, rows=rows, vectors=vectors, replace_where=replace_where)


def update_rows(steps: _Steps, rows: Input, where: Input | None = None) -> None:
    state = steps.current()
    scratch = steps.filter_scratch(state, where, "where must have a condition")
    steps.write(scratch + steps.row_scratch(state, rows), rows=rows, where=where)


def delete_rows(steps: _Steps, ids: Input | None = None, where: Input | None = None) -> None:
    state, rule = steps.current(), "ids or a where with a condition is required"
    if ids is None and where is None:
        raise InvalidArgumentError(rule)
    scratch = steps.row_scratch(state, ids) + filter_scratch(state.ledger.slots, where)
    steps.write(scratch if ids else steps.filter_scratch(state, where, rule), ids=ids, where=where)


_EXPANSIONS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("declare_fields", "drop_field"), lambda steps, **given: steps.write(**given)),
    **dict.fromkeys(
        ("create_collection", "delete_collection", "rename_collection", "compact_collection"),
        lambda steps, **given: steps.change(**given),
    ),
    **{
        expansion.__name__: expansion
        for expansion in (
            *(describe_collection, count_rows, get_rows, search_rows, radius_search_rows),
            *(find_duplicate_rows, facet_rows, keyword_search_rows),
            *(upsert_rows, update_rows, delete_rows),
        )
    },
}
