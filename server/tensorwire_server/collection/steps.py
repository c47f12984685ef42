"""Turns a call on a collection into plain steps on its two tensors.

A search is three: match, search and fetch. A write is one, which commits by itself.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tensorwire.call import ALL, WRITES, Call, Input, Output, Stored
from tensorwire.errors import InvalidArgumentError
from tensorwire_server.collection import reads, searches, writes
from tensorwire_server.collection.compactor import Compactor
from tensorwire_server.collection.ledger.ledger import SLOT_BYTES
from tensorwire_server.collection.names import VECTORS
from tensorwire_server.collection.ranking import plans as ranking
from tensorwire_server.collection.state import State
from tensorwire_server.collection.step_list import StepList, Steps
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
    steps = Steps(call, arguments.pop("collection"), snapshot, compactor)
    if call.name in WRITES:
        snapshot.store.check_writable()
    registry.call(_EXPANSIONS[call.name], {"steps": steps, **arguments})
    return Call(call.name, tuple(steps.steps), steps.inputs, tuple(steps.wanted), call.owns_arrays)


def describe_collection(steps: Steps) -> None:
    steps.add("stat", ALL, outputs=steps.input(SimpleNamespace(info=steps.state().describe())))


def count_rows(steps: Steps, where: Input | None = None, **ball: Any) -> None:
    state = steps.state()
    if ball:
        counted = _near(steps, state, "radius_count", where, **ball)
        steps.add(ranking.only_count, ALL, counts=Output(counted, "counts"))
    else:
        given = {"state": steps.input(state), "corpus": steps.corpus(), "where": where}
        steps.add(reads.count_matches, ALL, **given)


def facet_rows(
    steps: Steps, field: str, limit: int | None = None, where: Input | None = None, **ball: Any
) -> None:
    state, rows = steps.state(), dict[str, Any](where=where)
    if ball:
        rows = {"indices": Output(_near(steps, state, "radius_search", where, **ball), "indices")}
    given = {"state": steps.input(state), "corpus": steps.corpus(), "field": field, "limit": limit}
    steps.add(ranking.count_values, ALL, **given, **rows)


def _near(
    steps: Steps,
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
    steps: Steps,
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


def search_rows(steps: Steps, k: int, **others: Any) -> None:
    if others.keys() <= _OF_A_PLAIN_SEARCH:
        _search(steps, "knn", {"k": k}, **others)
    else:
        _ranked_search(steps, k, **others)


def _ranked_search(
    steps: Steps,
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
    steps: Steps,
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
def _keyword_steps(first_input: int, **settings: Any) -> StepList:
    steps, names = StepList(), ("state", "corpus", "fields", "field", "text")
    inputs = {name: Input(number) for number, name in enumerate(names, first_input)}
    steps.add(ranking.search_keywords, ALL, **inputs, **settings)
    return steps


def radius_search_rows(
    steps: Steps, radius: float = 0.0, max_neighbors: int | None = None, **others: Any
) -> None:
    _search(steps, "radius_search", {"radius": radius, "max_neighbors": max_neighbors}, **others)


def _search(
    steps: Steps,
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
) -> StepList:
    """The inputs from ``first_input`` on are the state, the vectors and the fields' names."""
    steps = StepList()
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


def find_duplicate_rows(steps: Steps, radius: float = 0.0, where: Input | None = None) -> None:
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
    steps: Steps, rows: Input, vectors: Input, replace_where: Input | None = None
) -> None:
    state, given = steps.current(), steps.value(vectors)
    added = state.vectors.with_rows(writes.count_vectors(state, given))
    scratch = steps.row_scratch(state, rows) + 2 * SLOT_BYTES * added.shape[0]
    scratch += steps.filter_scratch(state, replace_where, "replace_where must have a condition")
    # The store knows whether the vectors stay in memory, and whether they have to move there.
    values = Operand(added.shape, given.dtype, location=Location.FILE)
    transaction, name = Transaction(steps.snapshot.store), steps.name + VECTORS
    after, stores = transaction.plan(Append(name=name, values=values), transaction.state(name), 0)
    if after.in_file and after.spec:  # Copying that file is rare, and has the store's room.
        stores -= after.spec.block_bytes
    steps.write(scratch, stores, rows=rows, vectors=vectors, replace_where=replace_where)


def update_rows(steps: Steps, rows: Input, where: Input | None = None) -> None:
    state = steps.current()
    scratch = steps.filter_scratch(state, where, "where must have a condition")
    steps.write(scratch + steps.row_scratch(state, rows), rows=rows, where=where)


def delete_rows(steps: Steps, ids: Input | None = None, where: Input | None = None) -> None:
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
