"""What the client's methods return."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Floats: TypeAlias = NDArray[np.floating[Any]]
Indices: TypeAlias = NDArray[np.int64]

if TYPE_CHECKING:  # Python's own TypeVar has defaults only from 3.13 on.
    from typing_extensions import TypeVar

    Codes = TypeVar("Codes", covariant=True, default=NDArray[np.signedinteger[Any]])
    MaxAbs = TypeVar("MaxAbs", covariant=True, default=NDArray[np.float32])
else:
    from typing import TypeVar

    Codes, MaxAbs = TypeVar("Codes", covariant=True), TypeVar("MaxAbs", covariant=True)


class CosSim(NamedTuple):
    """Cosine similarities, and the floored norms that they were divided by."""

    similarity: Floats
    x_norm: Floats
    y_norm: Floats


class Grads(NamedTuple):
    """The gradients of two inputs. The one that ``wrt=`` left out is None."""

    dx: Floats | None = None
    dy: Floats | None = None


class Neighbors(NamedTuple):
    """For each query its nearest rows: nearest first, ties by lower index, NaN last."""

    distances: Floats
    indices: Indices


class Matches(NamedTuple):
    """Rows within a radius. Query ``i`` owns ``offsets[i]:offsets[i + 1]`` of the other two."""

    distances: Floats
    indices: Indices
    offsets: Indices


class Quantized(NamedTuple, Generic[Codes, MaxAbs]):
    """Integer codes, and the magnitude that the largest code stands for.

    As an operand of ``matmul`` it may hold any two tensors, stored ones too.
    """

    codes: Codes
    max_abs: MaxAbs


class Top(NamedTuple):
    """The best values along an axis and their places: sorted, ties by lower index, NaN last."""

    values: Array
    indices: Indices


class SparseRows(NamedTuple):
    """The non-zero rows of a matrix: their numbers, sorted and distinct, and their values."""

    rows: Indices
    values: Floats


class Classes(NamedTuple):
    """For each sample its likeliest classes, likeliest first, ties by lower label."""

    log_probs: Floats
    labels: Indices


@dataclass(frozen=True)
class HSigmoidGrads:
    """A hierarchical-sigmoid loss and its gradients.

    When they are sparse, ``rows`` lists the nodes that ``dweight`` and ``dbias`` hold.
    """

    loss: Floats
    dx: Floats
    dweight: Floats
    dbias: Floats | None = None
    rows: Indices | None = None


@dataclass(frozen=True)
class StoredTensor:
    """A tensor on the server. As an argument it stands for whatever its name holds by then."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    persistent: bool
    version: str


@dataclass(frozen=True)
class ServerInfo:
    """What a server runs on, and its memory budget in bytes."""

    version: str
    backend: str
    device: str
    memory_limit: int
    memory_used: int
