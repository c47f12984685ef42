"""The types of ids and fields, by the words that `CollectionInfo` has for them."""

import pyarrow as pa

# The ids' name among the columns of a table, and in a filter.
ID = "$id"

ARROW_TYPES = {
    "null": pa.null(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "float": pa.float64(),
    "string": pa.string(),
    "timestamp": pa.timestamp("us"),
    "string_list": pa.list_(pa.string()),
}
WORDS = {arrow_type: word for word, arrow_type in ARROW_TYPES.items()}
