"""Seeded requests for every RPC: valid ones, bent at random by walking their descriptors."""

import functools
import math
from itertools import pairwise

import numpy as np
import pyarrow as pa
from google.protobuf.descriptor import FieldDescriptor as Field

from tensorwire.call import Call
from tensorwire.collection.boosts import read_boosts
from tensorwire.collection.tables import table
from tensorwire.collection.where import read_filter
from tensorwire.methods.pipeline import Steps
from tensorwire.v1 import collection_pb2, tensor_pb2
from tensorwire.wire import tensors
from tensorwire.wire.requests import Request
from tensorwire.wire.schema import CARRIERS, METHODS
from tensorwire_server.ops import registry

STORED = {"table": np.arange(12, dtype=np.float32).reshape(4, 3), "rows": np.array([1, 0])}
# The fields of a collection "table". One has a name that bent requests come upon.
FIELDS = {"rows": [1, None], "x": [0.5, 1], "tags": [["a"], None], "text": [None, "a"]}
FIELDS |= {"meta": [{"k": [1]}, "a"], "readers": [[4], []]}
# For each RPC that also goes through a stream, that stream's RPC.
CARRIED = {
    name: carrier
    for carrier in CARRIERS.values()
    for name in METHODS[carrier].request.DESCRIPTOR.fields_by_name
    if name != "chunk"
}
# Field 1000, which no message has.
UNKNOWN_FIELD = b"\xc0\x3e\x01"

_HUGE = (2**31 - 1, 2**31, 2**32 + 1, 2**40, 2**59, 2**62, 2**63 - 1)
_SCALARS = {
    Field.TYPE_BOOL: (True, False),
    Field.TYPE_ENUM: (*range(14), 99, -1),
    Field.TYPE_INT64: (*range(-3, 6), 33, -(2**63), *_HUGE),
    Field.TYPE_SFIXED64: (*range(-1, 4), -(2**63), *_HUGE),
    Field.TYPE_UINT32: (0, 1, 2, 2**32 - 1),
    Field.TYPE_DOUBLE: (0, 0.5, 1, 3, -1, 5e-324, 1e-30, 1e308, math.inf, -math.inf, math.nan),
    Field.TYPE_STRING: (*STORED, "", "absent", "../table", "a\nb\0", "é" * 9000),
    Field.TYPE_BYTES: (b"", b"\xff", bytes(12)),
}
_ELEMENTS = (0, 1, 2, -1, -2, 7, 1e-40, 3e38, 2.0**31, 2.0**62, -(2.0**63), math.inf, math.nan)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


@functools.cache
def valid_requests():
    """For each RPC but the carriers, requests or headers that succeed beside `STORED`."""
    rows = {"name": "table", "indices": np.array([3, 0]), "values": np.ones((2, 3), np.float32)}
    calls = [
        *((op, fields) for op, fields in registry.examples() if _is_small(fields)),
        ("transpose", {"x": STORED["table"], "axes": (1, 0)}),
        ("put", {"name": "new", "tensor": STORED["table"]}),
        ("append", {"name": "table", "values": rows["values"]}),
        ("set_rows", rows),
        ("add_to_rows", rows),
        ("get", {"name": "table", "indices": rows["indices"]}),
        ("delete", {"name": "new"}),
        ("pipeline", _pipeline()),
        ("stat", {"name": "table"}),
        ("list_tensors", {}),
        ("get_server_info", {}),
        ("list_collections", {}),
        *((op, {"collection": "table", **fields}) for op, fields in _on_collections()),
    ]
    requests = {}
    for name, fields in calls:
        call = fields if name == "pipeline" else Call.of(name, fields)
        request = METHODS[name].request.FromString(Request(call, METHODS[name]).header)
        requests.setdefault(name, []).append(request.header if is_streamed(name) else request)
    for name in ("upsert_rows", "update_rows", "get_rows", "delete_rows"):
        requests[name].append(_packed(requests[name][0]))
    return requests


def _on_collections():
    rows = table("", [1, 2], FIELDS)
    where = {"$or": [{"tags": {"$contains": "a"}}, {"$not": {"x": {"$in": [0.5]}}}], "rows": 1}
    which = {"where": (matching := read_filter("", where | {"meta.k": {"$in": [1, "a"]}}))}
    search = {**which, "queries": STORED["table"], "fields": ("rows", "tags")}
    boosts = [{"field": "x", "near": 1, "half_life": 2}, {"field": "text", "match": "a"}]
    boosts = [each | {"weight": 1} for each in (*boosts, {"where": {"rows": 1}})]
    by_id = {**which, "ids": table("", [2, 1, 7])}
    return [
        ("create_collection", {"dim": 3, "exist_ok": True}),
        ("create_collection", {"collection": "rows", "dim": 1, "exist_ok": True}),
        ("describe_collection", {}),
        ("delete_collection", {"collection": "absent"}),
        ("upsert_rows", {"rows": rows, "vectors": STORED["table"][:2]}),
        ("upsert_rows", {"rows": rows, "vectors": STORED["table"][:2], "replace_where": matching}),
        ("update_rows", {"rows": rows}),
        ("declare_fields", {"fields": (("x", "float"), ("meta", "json"))}),
        ("drop_field", {"name": "text"}),
        ("drop_field", {"name": "rows"}),
        ("compact_collection", {}),
        ("rename_collection", {"new_name": "rows", "replace": True}),
        ("delete_rows", by_id),
        ("get_rows", {**by_id, "vectors": True, "after": pa.array([0]), "limit": 2}),
        ("get_rows", {"all_fields": True, "vectors": True}),
        ("count_rows", which),
        ("count_rows", {**which, "near": STORED["table"][0], "radius": 9.0}),
        ("search_rows", {**search, "k": 2}),
        ("search_rows", {**which, "k": 2}),
        ("search_rows", {**search, "k": 2, "boost": read_boosts("", boosts), "group_by": "rows"}),
        ("search_rows", {**by_id, "ids": table("", [1]), "k": 1, "offset": 1, "vectors": True}),
        ("keyword_search_rows", {**which, "field": "text", "text": "a b", "k": 2}),
        ("facet_rows", {**which, "field": "tags", "near": STORED["table"][0], "radius": 9.0}),
        ("radius_search_rows", {**search, "radius": 9.0}),
        ("radius_search_rows", {**which, "radius": 9.0}),
        ("find_duplicate_rows", {**which, "radius": 9.0}),
    ]


def _packed(request):
    twin = type(request).FromString(request.SerializeToString())
    rows = twin.rows if hasattr(twin, "rows") else twin.ids
    packed = tensors.inline_fields(np.frombuffer(rows.SerializeToString(), np.uint8))
    rows.CopyFrom(collection_pb2.Rows(packed=packed))
    return twin


def _pipeline():
    p = Steps()
    found = p.knn(STORED["table"], "table", 2, exclude="rows")
    rows = p.take("table", found.indices)
    p.add_to_rows("table", STORED["rows"], p.reduce(rows * 0, "sum", axis=0))
    near = p.radius_search(p.get("table", indices=STORED["rows"]), STORED["table"], 9.0)
    stored = p.put("new", p.reshape(near.distances, (-1, 1)))
    return p._call([found, stored, p.stat("rows"), p.append("new", [[1]]), p.delete("new")])


def _is_small(value):
    if isinstance(value, dict):
        return all(map(_is_small, value.values()))
    return value.size <= 16384 if isinstance(value, np.ndarray) else np.ndim(value) <= 1


def is_streamed(name):
    return "chunk" in METHODS[name].request.DESCRIPTOR.fields_by_name


def parts(message):
    """``message`` and all the messages in it."""
    nested = (value for field, value in message.ListFields() if field.message_type)
    items = (item for value in nested for item in (value if hasattr(value, "add") else [value]))
    return [message, *(part for item in items for part in parts(item))]


def tensors_in(message):
    return [part for part in parts(message) if isinstance(part, tensor_pb2.Tensor)]


def bend(rng, message):
    """Changes one thing. Most changes keep the encoding valid, to get as far as the op."""
    found = tensors_in(message)
    if found and rng.random() < 0.6:
        pick(rng, (_extents, _extents, _retype, _refill, _reshape))(rng, found)
    else:
        _any_field(rng, message if rng.random() < 0.6 else pick(rng, parts(message)))


def _any_field(rng, message):
    field = pick(rng, [*message.DESCRIPTOR.fields, None])
    if field is None:
        message.MergeFromString(UNKNOWN_FIELD)
        return
    message.ClearField(field.name)
    if rng.random() < 0.15:
        return
    value = getattr(message, field.name)
    if isinstance(value, tensor_pb2.Operand) and rng.random() < 0.6:
        value.tensor.shape.extend(rng.integers(0, 4, rng.integers(3)))
        _retype(rng, [value.tensor])
    elif hasattr(value, "add"):
        for _ in range(pick(rng, (1, 2, 300))):
            value.add()
        _any_field(rng, value[0])
    elif field.message_type:
        value.SetInParent()
        _any_field(rng, value)
    elif hasattr(value, "extend"):
        value.extend(pick(rng, _SCALARS[field.type]) for _ in range(pick(rng, (1, 2, 3, 33))))
    else:
        setattr(message, field.name, pick(rng, _SCALARS[field.type]))


def _fill(tensor, elements):
    """Gives ``tensor`` as many bytes as its shape and type call for, where that is few."""
    size = math.prod(tensor.shape)
    if tensor.dtype in tensors.DTYPES and 0 <= size <= 1 << 16:
        with np.errstate(all="ignore"):
            tensor.data = np.resize(elements, size).astype(tensors.DTYPES[tensor.dtype]).tobytes()


def _extents(rng, found):
    """Replaces an extent wherever it occurs, so that the shapes still agree with each other."""
    extents = sorted({extent for tensor in found for extent in tensor.shape})
    new = dict(zip(rng.permutation(extents), (pick(rng, (0, 0, 1, 5)),), strict=False))
    if 0 in new.values() and rng.random() < 0.7:  # An empty tensor can claim any other extent.
        new.setdefault(pick(rng, extents), pick(rng, _HUGE))
    for tensor in found:
        tensor.shape[:] = [new.get(extent, extent) for extent in tensor.shape]
        _fill(tensor, [0, 1])


def _retype(rng, found):
    dtype = pick(rng, list(tensors.DTYPES))
    for tensor in found if rng.random() < 0.3 else [pick(rng, found)]:
        tensor.dtype = dtype
        _fill(tensor, [1, 0])


def _refill(rng, found):
    _fill(pick(rng, found), rng.choice(_ELEMENTS, 3))


def _reshape(rng, found):
    ones = [1] * pick(rng, (1, 30, 31))
    form = pick(
        rng, (lambda s: s[1:], lambda s: s[::-1], lambda s: ones + s, lambda s: s + ones[:1])
    )
    for tensor in found if rng.random() < 0.5 else [pick(rng, found)]:
        tensor.shape[:] = form(list(tensor.shape))
        _fill(tensor, [0, 1])


def as_stream(rng, name, request):
    """The RPC that streams ``request``, and its messages, with chunks cut and mixed at random."""
    method = METHODS[CARRIED.get(name, name)]
    first = method.request(**{name if name in CARRIED else "header": request})
    queues = []
    for stream_id, tensor in enumerate(tensors_in(first), 7):
        if data := tensor.data:
            tensor.data, tensor.stream_id = b"", stream_id
            cuts = sorted({0, *rng.integers(len(data), size=2), len(data)})
            queues.append([(stream_id, data[a:b]) for a, b in pairwise(cuts)])
    messages = [first]
    while queues := [queue for queue in queues if queue]:
        stream_id, data = pick(rng, queues).pop(0)
        messages.append(method.request(chunk={"stream_id": stream_id, "data": data}))
    return method, [message.SerializeToString() for message in messages]


def broken_sequences(rng, method, messages):
    """Variations of a valid stream that has chunks. The server must refuse every one."""

    def chunk(stream_id, data):
        return method.request(chunk={"stream_id": stream_id, "data": data}).SerializeToString()

    header, at = messages[0], rng.integers(1, len(messages))
    before, this, after = messages[:at], messages[at], messages[at + 1 :]
    own = method.request.FromString(this).chunk
    return {
        "nothing": [],
        "no header": messages[1:],
        "no chunks": [header],
        "a second header": [*before, header, this, *after],
        "a missing chunk": [*before, *after],
        "a surplus chunk": [*messages, this],
        "a surplus byte": [*messages, chunk(own.stream_id, b"\0")],
        "an unknown stream": [*before, chunk(pick(rng, (0, 99, 2**32 - 1)), own.data), *after],
        "an empty chunk": [*before, chunk(own.stream_id, b""), this, *after],
        "an empty message": [*before, b"", this, *after],
        "a cut message": [*before, this[:-1], *after],
        "an unknown field": [*before, this + UNKNOWN_FIELD, *after],
        "no protobuf": [*before, b"\xff" * 9, *after],
    }
