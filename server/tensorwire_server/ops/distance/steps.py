"""What differs between metrics, as steps that the Numba kernels take as an argument.

Each class of step is a Numba type of its own. So a kernel is compiled, and cached, once for each
step that it is given, with the step's functions inlined. They all work on `simd` vectors.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import (
    NativeValue,
    lower_getattr_generic,
    models,
    register_model,
    typeof_impl,
    unbox,
)

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline
from tensorwire_server.ops.distance.power import power

# Marks a p-norm that must be measured again. No true one is negative.
DOUBTFUL = -1
# The width of a register tile. With 4 rows, eight totals keep two multiply-add units of latency 4
# busy, and leave room for the operands in 16 registers.
_NARROW = 2
# AVX-512 has 32. A step with few temporaries then takes twice the totals, for a third fewer loads.
_WIDE = 4 if simd.REGISTER_BYTES == 64 else _NARROW


class Step:
    """A distance is ``finish`` of a total, to which each pair of coordinates is added.

    A step with a gradient also has ``slope``: a pair's weight times the derivative of its distance
    by one coordinate's difference. It gives that as two factors, for the caller's multiply-add.
    """

    REGISTERS = _NARROW

    @staticmethod
    @inline
    def zeros(like: Any) -> Any:
        """The empty totals of one row of a register tile."""
        return simd.zeros(like, simd.lanes(like, _NARROW))

    @staticmethod
    @inline
    def merge(total: Any, other: Any) -> Any:
        """Joins the totals of two blocks of coordinates."""
        return total + other

    @staticmethod
    @inline
    def merge_lanes(total: Any) -> Any:
        """Joins the lanes' totals, into every lane."""
        return simd.splat(simd.sum_lanes(total), total)

    @staticmethod
    @inline
    def finish(total: Any, p: float) -> Any:
        return total

    @staticmethod
    @inline
    def check(total: Any, result: Any, least: float) -> tuple[Any, bool]:
        """The result, and whether a lane of it must be measured again.

        If ``least`` is positive, a total below it or at infinity may have left the float range on
        the way, and its result becomes DOUBTFUL.
        """
        if least > 0:
            doubtful = (total < least) | (total == np.inf)
            if simd.any_lane(doubtful):
                return simd.select(doubtful, DOUBTFUL, result), True
        return result, False


class _WideStep(Step):
    REGISTERS = _WIDE

    @staticmethod
    @inline
    def zeros(like: Any) -> Any:
        return simd.zeros(like, simd.lanes(like, _WIDE))


class Product(_WideStep):
    """The result is an offset less the inner product. The offset comes in p's place: it is 0 for
    neg_dot, and 1 for the cosine distance of unit rows."""

    @staticmethod
    @inline
    def add(total: Any, a: Any, b: Any, p: float) -> Any:
        return simd.fma(a, b, total)

    @staticmethod
    @inline
    def finish(total: Any, p: float) -> Any:
        return p - total if p == 0 else simd.minimum(2, simd.maximum(0, p - total))

    @staticmethod
    @inline
    def check(total: Any, result: Any, least: float) -> tuple[Any, bool]:
        """Any number can be a result here, so one in doubt is not marked, but found again."""
        return result, simd.any_lane(doubtful_product(result, least))


@inline
def doubtful_product(result: Any, least: float) -> Any:
    """Whether it is below ``least``, or not finite."""
    return (result < least) | (result - result != 0)


class Count(Step):
    """The totals' bits are integers. Seeing NaN would double its time, so the caller does that."""

    @staticmethod
    @inline
    def add(total: Any, a: Any, b: Any, p: float) -> Any:
        count = simd.to_bits(total)
        return simd.bitcast(count + simd.convert(a != b, count), total)

    @staticmethod
    @inline
    def merge(total: Any, other: Any) -> Any:
        return simd.bitcast(simd.to_bits(total) + simd.to_bits(other), total)

    @staticmethod
    @inline
    def merge_lanes(total: Any) -> Any:
        count = simd.to_bits(total)
        return simd.bitcast(simd.splat(simd.sum_lanes(count), count), total)

    @staticmethod
    @inline
    def finish(total: Any, p: float) -> Any:
        return simd.convert(simd.to_bits(total), total)


class Absolute(Step):
    @staticmethod
    @inline
    def add(total: Any, a: Any, b: Any, p: float) -> Any:
        # p is 1. This is an addition, on the multiply-add units, which would otherwise stand idle.
        return simd.fma(abs(a - b), p, total)

    @staticmethod
    @inline
    def slope(difference: Any, weight: Any, distance: Any, p: float) -> tuple[Any, Any]:
        sign = simd.to_bits(simd.copysign(0, difference))
        signed = simd.bitcast(simd.to_bits(weight) ^ sign, weight)
        # A difference of zero or NaN is its own term, whatever the weight.
        return simd.select(abs(difference) > 0, signed, difference), simd.splat(1, weight)


class Square(Step):
    """The result is the p-th root of the sum of squares: 1 for sqeuclidean, or 2."""

    @staticmethod
    @inline
    def add(total: Any, a: Any, b: Any, p: float) -> Any:
        difference = a - b
        return simd.fma(difference, difference, total)

    @staticmethod
    @inline
    def finish(total: Any, p: float) -> Any:
        return simd.sqrt(total) if p == 2 else total

    @staticmethod
    @inline
    def slope(difference: Any, weight: Any, distance: Any, p: float) -> tuple[Any, Any]:
        """The weights already hold what is the same for all of a pair's coordinates."""
        return difference, weight


class Power(Step):
    @staticmethod
    @inline
    def add(total: Any, a: Any, b: Any, p: float) -> Any:
        return total + power(abs(a - b), p)

    @staticmethod
    @inline
    def finish(total: Any, p: float) -> Any:
        return power(total, 1 / p)

    @staticmethod
    @inline
    def slope(difference: Any, weight: Any, distance: Any, p: float) -> tuple[Any, Any]:
        size = abs(difference)
        if p < 1:
            ratio = simd.select(size == 0, 0, distance / size)
            weight = simd.select(size == 0, 0, weight)
        else:
            ratio = simd.minimum(1, size / distance)
        # Half of the power goes to the weight, which may bring back a slope that would underflow.
        root = power(ratio, abs(p - 1) / 2)
        return simd.copysign(root, difference), root * weight


class Whole(Power):
    """A small whole p above 2, for which multiplying is several times as fast as `power`."""

    @staticmethod
    @inline
    def add(total: Any, a: Any, b: Any, p: float) -> Any:
        size = abs(a - b)
        square = size * size
        factor = size if int(p) & 1 else square
        if p > 4:
            factor *= square
        if p > 6:
            factor *= square
        return simd.fma(square, factor, total)


class Largest(Step):
    """Magnitudes are in the order of their bits, where NaN is largest of all, and so is kept."""

    @staticmethod
    @inline
    def add(total: Any, a: Any, b: Any, p: float) -> Any:
        return _larger(total, abs(a - b))

    @staticmethod
    @inline
    def merge(total: Any, other: Any) -> Any:
        return _larger(total, other)

    @staticmethod
    @inline
    def merge_lanes(total: Any) -> Any:
        bits = simd.to_bits(total)
        return simd.bitcast(simd.splat(simd.max_lanes(bits), bits), total)

    @staticmethod
    @inline
    def slope(difference: Any, weight: Any, distance: Any, p: float) -> tuple[Any, Any]:
        tied = simd.convert(abs(difference) == distance, weight)
        return simd.copysign(tied, difference), weight


@inline
def _larger(a: Any, b: Any) -> Any:
    return simd.bitcast(simd.maximum(simd.to_bits(a), simd.to_bits(b)), a)


class _StepType(types.Dummy):  # type: ignore[misc]
    def __init__(self, step: type[Step]) -> None:
        self.step = step
        super().__init__(step.__name__)


@infer_getattr
class _StepFunctions(AttributeTemplate):  # type: ignore[misc]
    key = _StepType

    def generic_resolve(self, step_type: _StepType, name: str) -> Any:
        return types.Dispatcher(getattr(step_type.step, name))


# The type says it all, so a step and its functions have no value at run time.
typeof_impl.register(Step)(lambda step, context: _StepType(type(step)))
register_model(_StepType)(models.OpaqueModel)
unbox(_StepType)(lambda step_type, step, c: NativeValue(c.context.get_dummy_value()))
lower_getattr_generic(_StepType)(lambda context, *_: context.get_dummy_value())
