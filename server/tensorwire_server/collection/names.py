"""What the layers around know of collections. Unlike the rest, this does not import Arrow."""

# A collection is stored as two tensors, whose names end so.
VECTORS, LOG = "@vectors", "@log"
WRITES = {"create_collection", "delete_collection", "upsert_rows", "update_rows", "delete_rows"}
# Only the compactor calls `compact`.
CALLS = {*WRITES, "compact", "describe_collection", "count_rows", "get_rows"}
CALLS |= {"search_rows", "radius_search_rows"}
