"""Finds the plan of a step on a collection."""

from collections.abc import Callable, Mapping
from typing import Any

from tensorwire_server.collection import compaction, reads, searches, writes
from tensorwire_server.collection.state import State
from tensorwire_server.ops import registry
from tensorwire_server.ops.plan import Plan

_PLANNERS: dict[str, Callable[..., Plan]] = {
    planner.__name__: planner
    for planner in (
        *(reads.describe_collection, reads.count_rows, reads.get_rows),
        *(searches.search_rows, searches.radius_search_rows),
        *(writes.create_collection, writes.upsert_rows, writes.update_rows, writes.delete_rows),
        compaction.compact,
    )
}


def plan(op: str, state: State | None, fields: Mapping[str, Any]) -> Plan:
    """Only `create_collection` takes a state of None, for a name that is free."""
    return registry.call(_PLANNERS[op], {"state": state, **fields})
