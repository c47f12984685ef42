"""The Python client of Tensorwire: fast, accurate tensor ops and exact search over gRPC."""

import importlib
from typing import TYPE_CHECKING

from tensorwire.codes import ClassCode, CustomCode, Paths, SimpleCode
from tensorwire.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    Reason,
    ResourceExhaustedError,
    TensorwireError,
    UnauthenticatedError,
    UnavailableError,
)
from tensorwire.huffman import huffman_paths
from tensorwire.results import (
    Classes,
    CosSim,
    Grads,
    HSigmoidGrads,
    Matches,
    Neighbors,
    Quantized,
    ServerInfo,
    SparseRows,
    StoredTensor,
    Top,
)

__version__ = "0.1.0"

__all__ = [
    "TLS",
    "AsyncClient",
    "ClassCode",
    "Classes",
    "Client",
    "CosSim",
    "CustomCode",
    "DeadlineExceededError",
    "FailedPreconditionError",
    "Grads",
    "HSigmoidGrads",
    "InternalError",
    "InvalidArgumentError",
    "Matches",
    "Neighbors",
    "NotFoundError",
    "Paths",
    "Quantized",
    "Reason",
    "ResourceExhaustedError",
    "ServerInfo",
    "SimpleCode",
    "SparseRows",
    "StoredTensor",
    "TensorwireError",
    "Top",
    "UnauthenticatedError",
    "UnavailableError",
    "huffman_paths",
    "local",
]

if TYPE_CHECKING:
    from tensorwire.async_client import AsyncClient
    from tensorwire.channels import TLS
    from tensorwire.client import Client
    from tensorwire.private_server import local
else:
    # These need gRPC, which kernel tests and benchmarks on a GPU machine can do without.
    _MODULES = {
        "AsyncClient": "async_client",
        "Client": "client",
        "TLS": "channels",
        "local": "private_server",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'tensorwire' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tensorwire.{_MODULES[name]}"), name)

    def __dir__():
        return [*__all__, "__version__"]
