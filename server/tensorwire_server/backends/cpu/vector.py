"""The Numba type behind `simd`: an LLVM vector, its operators, and how to define a primitive.

Everything here emits LLVM instructions straight into the calling kernel. Numba compiles no
function for it, so it adds little to a kernel's compile time, and kernels can be cached.
"""

import functools
import inspect
import operator
import platform
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.errors import TypingError
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model

# A signature, and ``emit(context, builder, *values)``, which gives the result's LLVM value.
Definition: TypeAlias = tuple[Any, Callable[..., Any]]

INT32 = ir.IntType(32)

_TARGET = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
ARM = platform.machine().lower() in ("aarch64", "arm64")
# LLVM's names for what the CPU that Numba compiles for can do, such as "avx2".
FEATURES = frozenset(name[1:] for name in _TARGET.split(",") if name.startswith("+"))
REGISTER_BYTES = 64 if "avx512bw" in FEATURES else 32 if "avx2" in FEATURES else 16


class Vector(types.Type):  # type: ignore[misc]
    """``count`` lanes of ``dtype``. With boolean lanes it is a mask."""

    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype = dtype
        self.count = count
        super().__init__(f"Vector({dtype}, {count})")

    @property
    def kind(self) -> str:
        """As in NumPy: f, i, u or b."""
        return str(self.dtype)[0]

    @property
    def bits(self) -> int:
        return 1 if self.kind == "b" else int(self.dtype.bitwidth)

    @property
    def llvm(self) -> Any:
        floats = {32: ir.FloatType(), 64: ir.DoubleType()}
        lane = floats[self.bits] if self.kind == "f" else ir.IntType(self.bits)
        return ir.VectorType(lane, self.count)

    @property
    def suffix(self) -> str:
        """How the names of LLVM's intrinsics spell this type."""
        return f"v{self.count}{'f' if self.kind == 'f' else 'i'}{self.bits}"

    def of(self, dtype: Any) -> "Vector":
        return Vector(dtype, self.count)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def primitive(define: Callable[..., Definition]) -> Callable[..., Any]:
    """Makes a function for kernels from one that maps argument types to a `Definition`.

    Arguments are cast to the signature's types, so a scalar in a vector's place fills every lane.
    An argument that was left out has the type ``none``.
    """
    parameters = inspect.signature(define)

    @functools.wraps(define)
    def typer(typing: Any, *args: Any, **kwargs: Any) -> Any:
        bound = parameters.bind(*args, **kwargs)
        bound.apply_defaults()
        signature, emit = define(*(types.none if arg is None else arg for arg in bound.args))

        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            result = emit(context, builder, *values)
            return context.get_dummy_value() if signature.return_type == types.none else result

        return signature, lower

    first = inspect.Parameter("typing", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    with_context = parameters.replace(parameters=[first, *parameters.parameters.values()])
    typer.__signature__ = with_context  # type: ignore[attr-defined]
    function: Callable[..., Any] = intrinsic(prefer_literal=True)(typer)
    return function


def common(*operands: Any, kinds: str = "fiub") -> Vector:
    """The one vector type among ``operands``. The rest must be scalars that its lanes can hold."""
    vectors = {operand for operand in operands if isinstance(operand, Vector)}
    if len(vectors) == 1 and (vector := vectors.pop()).kind in kinds:
        scalars = (types.Integer, types.Boolean, *[types.Float] * (vector.kind == "f"))
        if all(isinstance(operand, (Vector, *scalars)) for operand in operands):
            return vector
    raise TypingError(f"expected vectors of one type, of a kind in {kinds!r}, got {operands}")


def lane_type(like: Any) -> Any:
    return types.unliteral(getattr(like, "dtype", like))


def known(literal: Any) -> int:
    if not isinstance(literal, types.IntegerLiteral):
        raise TypingError(f"expected an integer known at compile time, got {literal}")
    return int(literal.literal_value)


def vector_like(like: Any, width: Any) -> Vector:
    """The type that a primitive's ``like`` and ``width`` name."""
    dtype = lane_type(like)
    if width != types.none:
        return Vector(dtype, known(width))
    if isinstance(like, Vector):
        return like
    return Vector(dtype, REGISTER_BYTES * 8 // getattr(dtype, "bitwidth", 8))


def of_numbers(vector: Vector) -> Vector:
    """Refuses a mask."""
    if vector.kind == "b":
        raise TypingError("masks have no layout in memory: view the array as uint8")
    return vector


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Calls one of LLVM's intrinsics."""
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def constant(vector: Vector, values: Any) -> Any:
    """``values`` is one number for all lanes, or a list with one for each."""
    return ir.Constant(vector.llvm, values if isinstance(values, list) else [values] * vector.count)


def pick(builder: Any, first: Any, second: Any, indices: Any) -> Any:
    """The lanes at ``indices`` of two LLVM vectors laid end to end."""
    indices = list(indices)
    return builder.shuffle_vector(
        first, second, constant(Vector(types.int32, len(indices)), indices)
    )


@lower_cast(types.Number, Vector)  # type: ignore[untyped-decorator]
@lower_cast(types.Boolean, Vector)  # type: ignore[untyped-decorator]
def _fill(context: Any, builder: Any, scalar: Any, vector: Vector, value: Any) -> Any:
    value = context.cast(builder, value, scalar, vector.dtype)
    first = builder.insert_element(constant(vector, 0), value, INT32(0))
    return pick(builder, first, first, [0] * vector.count)


def compare(builder: Any, vector: Vector, relation: str, left: Any, right: Any) -> Any:
    """As for scalars, NaN is unequal to everything, and neither less nor greater."""
    if vector.kind == "f":
        method = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
    else:
        method = builder.icmp_signed if vector.kind == "i" else builder.icmp_unsigned
    return method(relation, left, right)


def _operator(
    function: Any, arity: int, kinds: str, emit: Callable[..., Any], result: Any = None
) -> None:
    """Gives vectors an operator: ``emit(builder, vector, *values)``, with lanes of ``result``."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        def generic(self, args: Any, kwargs: Any) -> Any:
            if not any(isinstance(arg, Vector) for arg in args):
                return None
            vector = common(*args, kinds=kinds)
            return vector.of(result or vector.dtype)(*[vector] * arity)

    infer_global(function)(Template)
    lower_builtin(function, *[Vector] * arity)(
        lambda context, builder, signature, values: emit(builder, signature.args[0], *values)
    )


def _instruction(by_kind: dict[str, str], builder: Any, vector: Vector, *values: Any) -> Any:
    return getattr(builder, by_kind[vector.kind])(*values)


def _absolute(builder: Any, vector: Vector, value: Any) -> Any:
    if vector.kind == "f":
        return call(builder, f"llvm.fabs.{vector.suffix}", vector.llvm, value)
    return call(builder, f"llvm.abs.{vector.suffix}", vector.llvm, value, cgutils.false_bit)


def _negative(builder: Any, vector: Vector, value: Any) -> Any:
    return builder.fneg(value) if vector.kind == "f" else builder.sub(constant(vector, 0), value)


def _inverse(builder: Any, vector: Vector, value: Any) -> Any:
    return builder.xor(value, constant(vector, -1))


def _comparison(relation: str, builder: Any, vector: Vector, left: Any, right: Any) -> Any:
    return compare(builder, vector, relation, left, right)


_INSTRUCTIONS = {
    "add": {"f": "fadd", "i": "add", "u": "add"},
    "sub": {"f": "fsub", "i": "sub", "u": "sub"},
    "mul": {"f": "fmul", "i": "mul", "u": "mul"},
    "truediv": {"f": "fdiv"},
    "lshift": {"i": "shl", "u": "shl"},
    "rshift": {"i": "ashr", "u": "lshr"},
    "and": dict.fromkeys("iub", "and_"),
    "or": dict.fromkeys("iub", "or_"),
    "xor": dict.fromkeys("iub", "xor"),
}
_RELATIONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "ge": ">=", "gt": ">"}

for _name, _by_kind in _INSTRUCTIONS.items():
    for _form in (f"__{_name}__", f"__i{_name}__"):
        _emit = functools.partial(_instruction, _by_kind)
        _operator(getattr(operator, _form), 2, "".join(_by_kind), _emit)
for _name, _relation in _RELATIONS.items():
    _emit = functools.partial(_comparison, _relation)
    _operator(getattr(operator, _name), 2, "fiub", _emit, types.boolean)
_operator(abs, 1, "fi", _absolute)
_operator(operator.neg, 1, "fi", _negative)
_operator(operator.invert, 1, "iub", _inverse)
