"""What each RPC does. Ops need no code here: the protos and the registry name them."""

import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from google.protobuf.message import Message

from tensorwire.results import StoredTensor
from tensorwire.v1 import compute_pb2, store_pb2
from tensorwire.wire.schema import OPS
from tensorwire.wire.tensors import DATA_TYPES
from tensorwire_server.engine.engine import Engine
from tensorwire_server.engine.storage import Storage
from tensorwire_server.rpc.exchanges import StreamedCall, UnaryCall

# The form of the call, and what gives its response unless it has streamed that.
Route: TypeAlias = tuple[
    type[UnaryCall] | type[StreamedCall], Callable[[Any], Awaitable[Message | None]]
]

# Even with the longest names and shapes, this many fit a message.
TENSORS_PER_PAGE = 2000


def routes(engine: Engine, storage: Storage) -> dict[str, Route]:
    """A route for each RPC, by its name in Python."""

    async def info(call: UnaryCall) -> Message:
        return compute_pb2.GetServerInfoResponse(**dataclasses.asdict(engine.info()))

    async def op(call: UnaryCall) -> Message:
        await engine.call(call.name, call)
        return call.response

    async def run(call: StreamedCall) -> None:
        await engine.call(call.name, call)

    async def write(call: UnaryCall | StreamedCall) -> Message:
        stored = await storage.write(call.name, call)
        return call.method.response(**({"stored": _message(stored)} if stored else {}))

    async def stat(call: UnaryCall) -> Message:
        stored = storage.describe(call.fields.get("name", ""))
        return store_pb2.StatResponse(stored=_message(stored))

    async def list_tensors(call: UnaryCall) -> None:
        everything = storage.describe_all()
        for start in range(0, len(everything), TENSORS_PER_PAGE):
            page = map(_message, everything[start : start + TENSORS_PER_PAGE])
            await call.write(store_pb2.ListTensorsResponse(tensors=page).SerializeToString())

    return {
        **dict.fromkeys(OPS, (UnaryCall, op)),
        "run": (StreamedCall, run),
        "get_server_info": (UnaryCall, info),
        **dict.fromkeys(("put", "append", "set_rows", "add_to_rows"), (StreamedCall, write)),
        "delete": (UnaryCall, write),
        "get": (StreamedCall, storage.get),
        "stat": (UnaryCall, stat),
        "list_tensors": (UnaryCall, list_tensors),
    }


def _message(stored: StoredTensor) -> store_pb2.StoredTensor:
    return store_pb2.StoredTensor(
        name=stored.name,
        dtype=DATA_TYPES[stored.dtype],
        shape=stored.shape,
        persistent=stored.persistent,
        version=stored.version,
    )
