"""What the protos say of each op, read from their descriptors so that no op needs code here."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from tensorwire.v1 import collection_pb2, compute_pb2, store_pb2

COMPUTE_SERVICE: str = compute_pb2.DESCRIPTOR.services_by_name["ComputeService"].full_name
STORE_SERVICE: str = store_pb2.DESCRIPTOR.services_by_name["StoreService"].full_name
COLLECTION_SERVICE: str = collection_pb2.DESCRIPTOR.services_by_name["CollectionService"].full_name
REASON_TRAILER = "tensorwire-reason"
# In the headers of a streamed call, once the server has reserved memory for it.
ADMITTED_HEADER = "tensorwire-admitted"
# By service, the RPC for calls that are too large for one message.
CARRIERS = {COMPUTE_SERVICE: "run", COLLECTION_SERVICE: "stream_rows"}


@dataclass(frozen=True)
class Method:
    """One RPC. ``name`` is its name in Python, in errors and in metrics."""

    service: str
    rpc: str
    request: type[Message]
    response: type[Message]
    takes_stream: bool
    streams_reply: bool

    @functools.cached_property
    def name(self) -> str:
        return _snake_case(self.rpc)

    @functools.cached_property
    def path(self) -> str:
        return f"/{self.service}/{self.rpc}"

    @functools.cached_property
    def arguments(self) -> Any:
        """The descriptor of the message that has its arguments."""
        header = self.request.DESCRIPTOR.fields_by_name.get("header")
        return header.message_type if header else self.request.DESCRIPTOR

    @functools.cached_property
    def carries_others(self) -> bool:
        """Whether its messages hold those of other RPCs, in fields with their names."""
        return self.name in CARRIERS.values()


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower()


def _methods(module: Any) -> list[Method]:
    (service,) = module.DESCRIPTOR.services_by_name.values()
    return [
        Method(
            service.full_name,
            method.name,
            getattr(module, method.input_type.name),
            getattr(module, method.output_type.name),
            method.client_streaming,
            method.server_streaming,
        )
        for method in service.methods
    ]


METHODS = {
    method.name: method
    for module in (compute_pb2, store_pb2, collection_pb2)
    for method in _methods(module)
}
OPS = [
    n for n in compute_pb2.RunRequest.DESCRIPTOR.fields_by_name if n in METHODS and n != "pipeline"
]


@functools.cache
def enum_words(enum: Any) -> Mapping[int, str]:
    """An enum's values as lower-case words, less the prefix and the unspecified one."""
    prefix = _snake_case(enum.name) + "_"
    return {v.number: v.name.lower().removeprefix(prefix) for v in enum.values if v.number}


@functools.cache
def enum_numbers(enum: Any) -> Mapping[str, int]:
    return {word: number for number, word in enum_words(enum).items()}
