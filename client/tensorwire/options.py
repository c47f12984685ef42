"""The ops' options, and the few rules about them that only the client can apply."""

import math
import numbers
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from tensorwire.arguments import WIRE_TYPES, Fields, TensorLike
from tensorwire.errors import InvalidArgumentError
from tensorwire.results import Quantized

Metric: TypeAlias = Literal[
    "minkowski",
    "euclidean",
    "l2",
    "cityblock",
    "manhattan",
    "l1",
    "chebyshev",
    "sqeuclidean",
    "cosine",
    "neg_dot",
    "bit_hamming",
]
Wrt: TypeAlias = Literal["x", "y"]
CodeType: TypeAlias = Literal["int16", "int8"]
Factor: TypeAlias = TensorLike | Quantized[TensorLike, TensorLike]
Reduction: TypeAlias = Literal["sum", "mean", "min", "max"]
Combination: TypeAlias = Literal["add", "subtract", "multiply", "divide", "minimum", "maximum"]
# Called with how much is done, and how much there is: bytes of a transfer, or an op's work.
Progress: TypeAlias = Callable[[int, int], object]

_NAMED_NORMS = {
    **dict.fromkeys(("euclidean", "l2"), 2.0),
    **dict.fromkeys(("cityblock", "manhattan", "l1"), 1.0),
    "chebyshev": math.inf,
}
_WIRE_METRICS = ("minkowski", "sqeuclidean", "cosine", "neg_dot", "bit_hamming")
_METRICS = (*_WIRE_METRICS, *_NAMED_NORMS)


def metric_fields(op: str, metric: str, p: float | None) -> Fields:
    """The wire's ``metric`` and ``p``, which know the named norms only as values of p."""
    if metric in _WIRE_METRICS:
        return {"metric": metric, "p": p}
    if metric not in _METRICS:
        raise InvalidArgumentError(
            f"{op}: metric must be one of {', '.join(_METRICS)}, got {metric!r}"
        )
    if p is not None:
        raise InvalidArgumentError(
            f"{op}: p goes only with metric 'minkowski', got p={p} with {metric!r}"
        )
    return {"metric": "minkowski", "p": _NAMED_NORMS[metric]}


def check_progress(op: str, progress: object) -> None:
    if not callable(progress):
        raise InvalidArgumentError(
            f"{op}: progress must be a function of (done, total), got {progress!r:.200}"
        )


def check_compute_mode(compute_mode: int | None) -> None:
    """Every path is accurate, so PyTorch's choice among them is checked and not sent."""
    if compute_mode not in (None, 0, 1, 2):
        raise InvalidArgumentError(
            f"cdist: compute_mode must be None, 0, 1 or 2, got {compute_mode!r}"
        )


def code_type(op: str, name: str, dtype: Any) -> Any:
    """Lets ``np.int8`` stand for ``"int8"``. The wire's own check would suggest every type."""
    word = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
    if word not in (None, *get_args(CodeType)):
        raise InvalidArgumentError(f"{op}: {name} must be int16 or int8, got {word!r}")
    return word


def factor_fields(name: str, factor: Factor) -> Fields:
    """One operand of ``matmul``. On the wire, codes are an operand that has a ``max_abs``."""
    if not isinstance(factor, Quantized):
        return {name: factor}
    if factor.max_abs is None:  # It would mean "unset", and the codes would pass for values.
        raise InvalidArgumentError(f"matmul: the max_abs of {name} is required")
    return {
        name: factor.codes,
        f"{name}_max_abs": factor.max_abs,
        f"{name}_channel_axis": factor.channel_axis,
    }


def dequantize_fields(
    codes: Factor, max_abs: TensorLike | None, channel_axis: int | None
) -> Fields:
    """The three arguments of ``dequantize``, which a `Quantized` may bring as one."""
    if isinstance(codes, Quantized):
        if max_abs is not None:
            raise InvalidArgumentError("dequantize: max_abs must be left out beside a Quantized")
        if channel_axis is None:
            channel_axis = codes.channel_axis
        elif codes.channel_axis not in (None, channel_axis):
            raise InvalidArgumentError(
                f"dequantize: channel_axis must be that of the Quantized, {codes.channel_axis}, "
                f"got {channel_axis}"
            )
        codes, max_abs = codes
    return {"codes": codes, "max_abs": max_abs, "channel_axis": channel_axis}


def type_word(dtype: Any) -> Any:
    """The wire's word for a type, however NumPy spells it. The wire refuses anything else."""
    try:
        return dtype if dtype is None else np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        return dtype


def vector_type(op: str, dtype: Any) -> str | None:
    """`type_word`, for a collection."""
    word: str | None = type_word(dtype)
    if word not in (None, *WIRE_TYPES):
        raise InvalidArgumentError(
            f"{op}: dtype must be a type of real numbers, got {dtype!r:.100}"
        )
    return word


def shape_field(shape: Any) -> Any:
    """Lets one integer stand for a shape. On the wire, the shape of a scalar is left unset."""
    if isinstance(shape, int | np.integer):
        return (shape,)
    if shape is None:
        raise InvalidArgumentError("reshape: shape must be a list of integers, got None")
    return None if isinstance(shape, tuple | list) and not shape else shape


def vector_axes(*shapes: tuple[int, ...]) -> list[int]:
    """The axes of the broadcast shape that have length 3 in all of ``shapes``."""
    rank = max(map(len, shapes), default=0)
    ranked = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return [axis for axis in range(rank) if all(shape[axis] == 3 for shape in ranked)]


def radius_fields(radius: Any) -> dict[str, Any]:
    """One number goes in the field that every server knows, and a tensor in its own."""
    single = isinstance(radius, numbers.Number | None) or getattr(radius, "ndim", None) == 0
    return {"radius": radius} if single else {"radii": radius}
