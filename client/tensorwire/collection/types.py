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
    "int_list": pa.list_(pa.int64()),
    # UTF-8 text. Arrow has had a type of its own for JSON only since release 19.
    "json": pa.binary(),
}
JSON = ARROW_TYPES["json"]
WORDS = {arrow_type: word for word, arrow_type in ARROW_TYPES.items()}


def as_arrow(values: Values) -> pa.Array:
    return pa.array(values.items, ARROW_TYPES[values.word])


def as_values(column: pa.Array) -> Values:
    word = WORDS[column.type]
    plain = {"timestamp": pa.int64(), "json": pa.string()}.get(word)
    items = (column if plain is None else column.view(plain)).to_pylist()
    if pa.types.is_list(column.type):
        items = [None if each is None else tuple(each) for each in items]
    return Values(word, tuple(items))
