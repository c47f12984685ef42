"""Tensorwire's Python client: fast, accurate tensor ops and exact search, embedded or served."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.3.0"

__all__ = [
    "TLS",
    "AsyncClient",
    "AsyncCollection",
    "AsyncPipeline",
    "ClassCode",
    "Classes",
    "Client",
    "Clusters",
    "Collection",
    "CollectionInfo",
    "CosSim",
    "CustomCode",
    "DeadlineExceededError",
    "Deferred",
    "Duplicates",
    "FailedPreconditionError",
    "Grads",
    "HSigmoidGrads",
    "Hits",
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
    "Rows",
    "ServerInfo",
    "SimpleCode",
    "SparseRows",
    "StoredTensor",
    "TensorwireError",
    "Top",
    "UnauthenticatedError",
    "UnavailableError",
    "Value",
    "embedded",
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
    from tensorwire.embedded_client import embedded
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
    from tensorwire.methods.collections import AsyncCollection, Collection
    from tensorwire.methods.pipeline import AsyncPipeline, Pipeline
    from tensorwire.private_server import local
    from tensorwire.results import (
        Classes,
        Clusters,
        CollectionInfo,
        CosSim,
        Duplicates,
        Grads,
        Hits,
        HSigmoidGrads,
        Matches,
        Neighbors,
        Quantized,
        Rows,
        ServerInfo,
        SparseRows,
        StoredTensor,
        Top,
    )
    from tensorwire.values import Deferred, Value
else:
    # Searched in this order, in which the one that needs gRPC comes last.
    _MODULES = (
        *("errors", "results", "codes", "huffman", "values", "private_server"),
        *("methods.pipeline", "methods.collections", "client", "embedded_client"),
        *("async_client", "channels"),
    )

    def __getattr__(name):
        for module in _MODULES if name in __all__ else ():
            if value := getattr(importlib.import_module(f"tensorwire.{module}"), name, None):
                return globals().setdefault(name, value)
        raise AttributeError(f"module 'tensorwire' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]
