"""The types of ids and fields, by the words that `CollectionInfo` has for them."""

import pyarrow as pa

from tensorwire.collection.plain import Values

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


def as_arrow(values: Values) -> pa.Array:
    return pa.array(values.items, ARROW_TYPES[values.word])


def as_values(column: pa.Array) -> Values:
    word = WORDS[column.type]
    items = (column.view(pa.int64()) if word == "timestamp" else column).to_pylist()
    if word == "string_list":
        items = [None if each is None else tuple(each) for each in items]
    return Values(word, tuple(items))
