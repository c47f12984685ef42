"""The Python client of Tensorwire: fast, accurate tensor ops and exact search over gRPC."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "TLS",
    "AsyncClient",
    "AsyncPipeline",
    "ClassCode",
    "Classes",
    "Client",
    "CosSim",
    "CustomCode",
    "DeadlineExceededError",
    "Deferred",
    "FailedPreconditionError",
    "Grads",
    "HSigmoidGrads",
    "InternalError",
    "InvalidArgumentError",
    "Matches",
    "Neighbors",
    "NotFoundError",
    "Paths",
    "PermissionDeniedError",
    "Pipeline",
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
    "Value",
    "huffman_paths",
    "local",
]

# A name is imported on first use. So the commands can handle Ctrl-C before NumPy loads, and kernel
# tests on a GPU machine can do without gRPC.
if TYPE_CHECKING:
    from tensorwire.async_client import AsyncClient
    from tensorwire.channels import TLS
    from tensorwire.client import Client
    from tensorwire.codes import ClassCode, CustomCode, Paths, SimpleCode
    from tensorwire.errors import (
        DeadlineExceededError,
        FailedPreconditionError,
        InternalError,
        InvalidArgumentError,
        NotFoundError,
        PermissionDeniedError,
        Reason,
        ResourceExhaustedError,
        TensorwireError,
        UnauthenticatedError,
        UnavailableError,
    )
    from tensorwire.huffman import huffman_paths
    from tensorwire.pipeline import AsyncPipeline, Pipeline
    from tensorwire.private_server import local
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
    from tensorwire.values import Deferred, Value
else:
    # Searched in this order, in which those that need gRPC come last.
    _MODULES = (
        *("errors", "results", "codes", "huffman", "values", "private_server"),
        *("channels", "client", "async_client", "pipeline"),
    )

    def __getattr__(name):
        for module in _MODULES if name in __all__ else ():
            if value := getattr(importlib.import_module(f"tensorwire.{module}"), name, None):
                return globals().setdefault(name, value)
        raise AttributeError(f"module 'tensorwire' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]
