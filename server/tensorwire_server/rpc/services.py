"""What each RPC does. Ops, reads and writes need no code here: the engine runs them all."""

import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from tensorwire.v1 import collection_pb2, compute_pb2, store_pb2
from tensorwire.wire.schema import METHODS
from tensorwire_server.engine import collection_steps
from tensorwire_server.engine.engine import Engine
from tensorwire_server.rpc.exchanges import StreamedCall, UnaryCall, describe

# The form of the call, and what answers it.
Route: TypeAlias = tuple[type[UnaryCall] | type[StreamedCall], Callable[[Any], Awaitable[None]]]

# Even with the longest names and shapes, this many fit a message.
TENSORS_PER_PAGE = 2000


def routes(engine: Engine) -> dict[str, Route]:
    """A route for each RPC, by its name in Python."""

    async def info(call: UnaryCall) -> None:
        call.response = compute_pb2.GetServerInfoResponse(**dataclasses.asdict(engine.info()))

    async def list_tensors(call: UnaryCall) -> None:
        visible = [each for each in engine.store.describe_all() if call.caller.may_use(each.name)]
        for start in range(0, len(visible), TENSORS_PER_PAGE):
            page = store_pb2.ListTensorsResponse()
            for stored in visible[start : start + TENSORS_PER_PAGE]:
                describe(page.tensors.add(), stored)
            await call.write(page.SerializeToString())

    async def list_collections(call: UnaryCall) -> None:
        from tensorwire_server.rpc import collections

        for each in collection_steps.describe_all(engine.store):
            if call.caller.may_use(each.name):
                page = collection_pb2.ListCollectionsResponse()
                collections.describe(page.info, each)
                await call.write(page.SerializeToString())

    special = {
        "get_server_info": info,
        "list_tensors": list_tensors,
        "list_collections": list_collections,
    }
    return {
        name: (StreamedCall if method.takes_stream else UnaryCall, special.get(name, engine.call))
        for name, method in METHODS.items()
    }
