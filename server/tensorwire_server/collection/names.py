"""What the layers around know of collections. Unlike the rest, this does not import Arrow."""

from collections.abc import Iterable

# A collection is stored as two tensors, whose names end so.
VECTORS, LOG = "@vectors", "@log"
CALLS = {
    *("create_collection", "delete_collection", "describe_collection"),
    *("rename_collection", "compact_collection", "declare_fields", "drop_field"),
    *("upsert_rows", "update_rows", "delete_rows"),
    *("facet_rows", "keyword_search_rows"),
    *("count_rows", "get_rows", "search_rows", "radius_search_rows", "find_duplicate_rows"),
}


def tensors_of(collection: str) -> tuple[str, str]:
    return collection + LOG, collection + VECTORS


def collections_in(tensors: Iterable[str]) -> set[str]:
    return {name.partition("@")[0] for name in tensors if name.endswith((LOG, VECTORS))}
