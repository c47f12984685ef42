"""What the layers around know of collections. Unlike the rest, this does not import Arrow."""

# A collection is stored as two tensors, whose names end so.
VECTORS, LOG = "@vectors", "@log"
# Only the compactor calls `compact`.
CALLS = {
    *("create_collection", "delete_collection", "describe_collection", "compact"),
    *("rename_collection", "compact_collection", "declare_fields", "drop_field"),
    *("upsert_rows", "update_rows", "delete_rows"),
    *("count_rows", "get_rows", "search_rows", "radius_search_rows"),
}
