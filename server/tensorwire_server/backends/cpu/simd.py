"""Portable SIMD vectors for Numba kernels.

    n = simd.lanes(x)  # What a register holds: a constant at compile time.
    total = simd.zeros(x)
    for i in range(0, x.size, n):
        v = simd.load_first(x, i, x.size - i)
        total = simd.fma(v, v, total)
    return simd.sum_lanes(total)

Vectors have ``+ - * / & | ^ ~ << >>``, ``abs``, and comparisons, which give masks. A scalar beside
a vector takes its type and fills its lanes. Integers wrap. Vectors pass to and from `inline`
functions, also in tuples, but not to Python.

``like`` names a lane type: an array, a vector, a scalar or a type such as ``np.float32``.
``width`` is any lane count known at compile time: a literal, a global or closure constant, or what
`lanes` gave (arithmetic on these is no longer constant). Left out, it is ``lanes(like)``. LLVM
spreads a wide vector over several registers. Offsets count elements of a C-contiguous array of
any rank, and are range-checked when Numba's bounds checking is on.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError

from tensorwire_server.backends.cpu.vector import (
    ARM,
    FEATURES,
    INT32,
    REGISTER_BYTES,
    Definition,
    Vector,
    call,
    common,
    compare,
    constant,
    known,
    lane_type,
    of_numbers,
    pick,
    primitive,
    vector_like,
)
from tensorwire_server.backends.cpu.vector_memory import (
    barrier,
    broadcast,
    fence,
    load,
    load_first,
    prefetch,
    store,
    store_first,
    stream,
    until_aligned,
)

__all__ = [
    "FEATURES", "HAS_BYTE_PRODUCTS", "HAS_HALVES", "REGISTER_BYTES", "SMALL_BYTE", "any_lane",
    "barrier", "bitcast", "broadcast", "byte_products", "convert", "copysign", "count_bits",
    "fence", "fma", "from_half", "iota", "join", "lane", "lanes", "load", "load_first", "mask_bits",
    "max_lanes", "maximum", "min_lanes", "minimum", "pair_products", "part", "polynomial",
    "prefetch", "rint", "select", "shuffle", "shuffler", "small_byte_products", "splat", "sqrt",
    "store", "store_first", "stream", "sum_lanes", "to_bits", "to_half", "until_aligned", "zeros",
]  # fmt: skip

# Making vectors


@primitive
def lanes(like: Any, times: Any = None) -> Definition:
    """The lanes of a vector, or else of a register of ``like``; ``times`` as many, if given."""
    count = vector_like(like, types.none).count * (1 if times == types.none else known(times))
    signature = types.IntegerLiteral(count)(like, times)
    return signature, lambda context, *_: context.get_constant(types.intp, count)


@primitive
def zeros(like: Any, width: Any = None) -> Definition:
    vector = vector_like(like, width)
    return vector(like, width), lambda *_: constant(vector, 0)


@primitive
def iota(like: Any, width: Any = None) -> Definition:
    """0, 1, 2 and so on."""
    vector = vector_like(like, width)
    return vector(like, width), lambda *_: constant(vector, list(range(vector.count)))


@primitive
def splat(value: Any, width: Any = None) -> Definition:
    """A scalar in every lane. ``simd.splat(1, like_this_vector)`` also converts it."""
    vector = width if isinstance(width, Vector) else vector_like(value, width)
    return vector(vector, width), lambda context, builder, filled, _: filled


# Lane by lane


def _float_intrinsic(name: str, *operands: Any) -> Definition:
    vector = common(*operands, kinds="f")

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        return call(builder, f"llvm.{name}.{vector.suffix}", vector.llvm, *values)

    return vector(*[vector] * len(operands)), emit


@primitive
def fma(a: Any, b: Any, c: Any) -> Definition:
    """``a * b + c``, rounded once where the CPU has the instruction, and twice elsewhere."""
    return _float_intrinsic("fmuladd", a, b, c)


@primitive
def polynomial(vector: Any, coefficients: Any) -> Definition:
    """Horner's rule with `fma`. ``coefficients`` is a tuple, from the highest power down."""
    signature, fused = _float_intrinsic("fmuladd", vector, vector, vector)

    def emit(context: Any, builder: Any, value: Any, numbers: Any) -> Any:
        pairs = zip(cgutils.unpack_tuple(builder, numbers), coefficients, strict=True)
        terms = (context.cast(builder, number, scalar, vector) for number, scalar in pairs)
        return functools.reduce(
            lambda total, term: fused(context, builder, total, value, term), terms
        )

    return signature.return_type(vector, coefficients), emit


@primitive
def sqrt(vector: Any) -> Definition:
    return _float_intrinsic("sqrt", vector)


@primitive
def rint(vector: Any) -> Definition:
    """Rounds half to even."""
    return _float_intrinsic("rint", vector)


@primitive
def copysign(magnitude: Any, sign: Any) -> Definition:
    return _float_intrinsic("copysign", magnitude, sign)


@primitive
def count_bits(vector: Any) -> Definition:
    """The number of bits that are set."""
    name = f"llvm.ctpop.{common(vector, kinds='iu').suffix}"
    return vector(vector), lambda _, builder, value: call(builder, name, vector.llvm, value)


def _extreme(relation: str, vector: Vector, context: Any, builder: Any, a: Any, b: Any) -> Any:
    return builder.select(compare(builder, vector, relation, a, b), a, b)


@primitive
def minimum(a: Any, b: Any) -> Definition:
    """``a if a < b else b``, so ``b`` where either is NaN."""
    vector = common(a, b)
    return vector(vector, vector), functools.partial(_extreme, "<", vector)


@primitive
def maximum(a: Any, b: Any) -> Definition:
    """``a if a > b else b``, so ``b`` where either is NaN."""
    vector = common(a, b)
    return vector(vector, vector), functools.partial(_extreme, ">", vector)


@primitive
def select(mask: Any, a: Any, b: Any) -> Definition:
    """``a if mask else b``. At least one of the two must be a vector."""
    vector = common(a, b)
    signature = vector(common(mask, vector.of(types.boolean)), vector, vector)
    return signature, lambda context, builder, *values: builder.select(*values)


@primitive
def convert(vector: Any, like: Any) -> Definition:
    """The same values in another lane type. A mask gives 0 and 1.

    Integers narrow by wrapping. Floats become integers by truncation, and must be in range.
    """
    source = common(vector)
    target = of_numbers(source.of(lane_type(like)))
    wider = target.bits > source.bits
    if source.kind == "f" and target.kind == "f":
        name = "fpext" if wider else "fptrunc"
    elif source.kind == "f":
        name = "fptosi" if target.kind == "i" else "fptoui"
    elif target.kind == "f":
        name = "sitofp" if source.kind == "i" else "uitofp"
    else:
        name = "trunc" if not wider else "sext" if source.kind == "i" else "zext"

    def emit(context: Any, builder: Any, value: Any, _: Any) -> Any:
        return value if value.type == target.llvm else getattr(builder, name)(value, target.llvm)

    return target(source, like), emit


HAS_HALVES = ARM or "f16c" in FEATURES


@primitive
def from_half(bits: Any) -> Definition:
    """The float32 values of float16 numbers, given as 16-bit integers."""
    if common(bits, kinds="iu").bits != 16:
        raise TypingError(f"expected 16-bit lanes, got {bits}")
    words, floats = bits.of(types.uint32), bits.of(types.float32)

    def in_hardware(context: Any, builder: Any, value: Any) -> Any:
        halves = builder.bitcast(value, ir.VectorType(ir.HalfType(), bits.count))
        return builder.fpext(halves, floats.llvm)

    def by_hand(context: Any, builder: Any, value: Any) -> Any:
        # LLVM's own fallback calls a library that Numba does not link.
        word = functools.partial(constant, words)
        value = builder.zext(value, words.llvm)
        sign = builder.shl(builder.and_(value, word(0x8000)), word(16))
        rest = builder.shl(builder.and_(value, word(0x7FFF)), word(13))
        # The product moves the exponent's bias from 15 to 127, and normalises subnormals.
        finite = builder.fmul(builder.bitcast(rest, floats.llvm), constant(floats, 2.0**112))
        special = builder.icmp_unsigned(">=", rest, word(0x7C00 << 13))
        top = builder.or_(sign, builder.select(special, word(0x7F800000), word(0)))
        return builder.bitcast(builder.or_(builder.bitcast(finite, words.llvm), top), floats.llvm)

    return floats(bits), in_hardware if HAS_HALVES else by_hand


@primitive
def to_half(vector: Any) -> Definition:
    """The bits of the nearest float16 numbers to float32 ones. It needs `HAS_HALVES`."""
    if common(vector).dtype != types.float32 or not HAS_HALVES:
        raise TypingError(f"expected float32 lanes on a CPU that converts float16, got {vector}")
    bits, halves = vector.of(types.uint16), ir.VectorType(ir.HalfType(), vector.count)

    def emit(context: Any, builder: Any, value: Any) -> Any:
        return builder.bitcast(builder.fptrunc(value, halves), bits.llvm)

    return bits(vector), emit


@primitive
def bitcast(vector: Any, like: Any) -> Definition:
    """The same bits in another lane type. Lanes of another size change the lane count."""
    dtype = lane_type(like)
    target = Vector(dtype, of_numbers(common(vector)).count * vector.bits // dtype.bitwidth)
    return target(vector, like), lambda _, builder, value, like: builder.bitcast(value, target.llvm)


@primitive
def to_bits(vector: Any) -> Definition:
    """`bitcast` to unsigned lanes of the same size."""
    target = vector.of(types.Integer.from_bitwidth(of_numbers(common(vector)).bits, signed=False))
    return target(vector), lambda context, builder, value: builder.bitcast(value, target.llvm)


# Across lanes


def _shuffle(a: Any, b: Any, indices: list[int], *constants: Any) -> Definition:
    vector = common(a, b)
    if not all(0 <= index < 2 * vector.count for index in indices):
        raise TypingError(f"two of {vector} have no lanes {indices}")
    signature = Vector(vector.dtype, len(indices))(vector, vector, *constants)
    return signature, lambda context, builder, a, b, *_: pick(builder, a, b, indices)


@primitive
def shuffle(a: Any, b: Any, indices: Any) -> Definition:
    """The lanes at ``indices``, a constant tuple, of ``a`` and ``b`` laid end to end."""
    return _shuffle(a, b, [known(index) for index in indices], indices)


def shuffler(indices: Callable[[int], Any]) -> Callable[..., Any]:
    """Makes, outside a kernel, a `shuffle` of ``(a, b)`` that takes ``indices(lanes(a))``."""
    return primitive(lambda a, b: _shuffle(a, b, list(indices(common(a, b).count))))


# The lanes of a, and then those of b.
join = shuffler(lambda count: range(2 * count))


@primitive
def part(vector: Any, index: Any, width: Any) -> Definition:
    """Piece number ``index``, a constant, of a vector cut into pieces of ``width`` lanes."""
    count = known(width)
    taken = range(known(index) * count, (known(index) + 1) * count)
    if taken.start < 0 or taken.stop > common(vector).count:
        raise TypingError(f"{vector} has no lanes {taken}")
    signature = Vector(vector.dtype, count)(vector, index, width)
    return signature, lambda context, builder, value, *_: pick(builder, value, value, taken)


@primitive
def lane(vector: Any, index: Any) -> Definition:
    """One lane, as a scalar."""

    def emit(context: Any, builder: Any, value: Any, index: Any) -> Any:
        if context.enable_boundscheck:
            cgutils.do_boundscheck(context, builder, index, index.type(vector.count))
        return builder.extract_element(value, index)

    return common(vector).dtype(vector, types.intp), emit


@primitive
def pair_products(a: Any, b: Any) -> Definition:
    """``a[2 i] * b[2 i] + a[2 i + 1] * b[2 i + 1]`` of 16 or 32 int16 lanes, as int32."""
    vector = common(a, b)
    if vector.dtype != types.int16 or vector.count not in (16, 32):
        raise TypingError(f"expected 16 or 32 lanes of int16, got {vector}")
    sums, register = Vector(types.int32, vector.count // 2), Vector(types.int32, 8)

    def with_avx2(context: Any, builder: Any, *operands: Any) -> Any:
        def sixteen(at: int) -> Any:
            parts = (pick(builder, value, value, range(at, at + 16)) for value in operands)
            return call(builder, "llvm.x86.avx2.pmadd.wd", register.llvm, *parts)

        first = sixteen(0)
        return first if vector.count == 16 else pick(builder, first, sixteen(16), range(16))

    def portably(context: Any, builder: Any, *operands: Any) -> Any:
        def every_other(at: int) -> Any:
            parts = (pick(builder, value, value, range(at, vector.count, 2)) for value in operands)
            return builder.mul(*(builder.sext(part, sums.llvm) for part in parts))

        return builder.add(every_other(0), every_other(1))

    return sums(vector, vector), with_avx2 if "avx2" in FEATURES else portably


HAS_BYTE_PRODUCTS = ("avx512vnni" if REGISTER_BYTES == 64 else "avxvnni") in FEATURES


@primitive
def byte_products(sums: Any, unsigned: Any, signed: Any) -> Definition:
    """Adds to each int32 lane the four products of the bytes in that lane of the other two.

    With `HAS_BYTE_PRODUCTS` that is one instruction for each register.
    """
    vector, count = common(sums, unsigned, signed), REGISTER_BYTES // 4
    if vector.dtype != types.int32 or vector.count % count:
        raise TypingError(f"expected whole registers of int32, got {vector}")
    register, every_byte = Vector(types.int32, count), Vector(types.int8, 4 * vector.count)

    def with_vnni(context: Any, builder: Any, *operands: Any) -> Any:
        name, pieces = f"llvm.x86.avx512.vpdpbusd.{8 * REGISTER_BYTES}", []
        for at in range(0, vector.count, count):
            parts = (pick(builder, value, value, range(at, at + count)) for value in operands)
            pieces.append(call(builder, name, register.llvm, *parts))
        return _joined(builder, pieces)

    def portably(context: Any, builder: Any, total: Any, *operands: Any) -> Any:
        both = [builder.bitcast(value, every_byte.llvm) for value in operands]
        for byte in range(4):
            a, b = (pick(builder, value, value, range(byte, every_byte.count, 4)) for value in both)
            product = builder.mul(builder.zext(a, vector.llvm), builder.sext(b, vector.llvm))
            total = builder.add(total, product)
        return total

    return vector(vector, vector, vector), with_vnni if HAS_BYTE_PRODUCTS else portably


# The largest size of a signed byte in `small_byte_products`.
SMALL_BYTE = 63 if "avx2" in FEATURES and not HAS_BYTE_PRODUCTS else 127


@primitive
def _saturating_byte_products(sums: Any, unsigned: Any, signed: Any) -> Definition:
    """AVX2 adds two products in 16 bits, which 2 * 255 * 63 still fits."""
    vector, register = common(sums, unsigned, signed), Vector(types.int32, 8)
    if vector.dtype != types.int32 or vector.count % 8:
        raise TypingError(f"expected whole registers of int32, got {vector}")
    shorts, every_byte = Vector(types.int16, 16), Vector(types.int8, 32)

    def emit(context: Any, builder: Any, total: Any, *operands: Any) -> Any:
        pieces = []
        for at in range(0, vector.count, 8):
            parts = (pick(builder, value, value, range(at, at + 8)) for value in operands)
            both = (builder.bitcast(part, every_byte.llvm) for part in parts)
            pairs = call(builder, "llvm.x86.avx2.pmadd.ub.sw", shorts.llvm, *both)
            ones = constant(shorts, 1)
            pieces.append(call(builder, "llvm.x86.avx2.pmadd.wd", register.llvm, pairs, ones))
        return builder.add(total, _joined(builder, pieces))

    return vector(vector, vector, vector), emit


# `byte_products` for signed bytes up to `SMALL_BYTE` in size, which is quick with AVX2 too.
small_byte_products = byte_products if SMALL_BYTE == 127 else _saturating_byte_products


def _joined(builder: Any, pieces: list[Any]) -> Any:
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [pick(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return pieces[0]


def _fold(vector: Vector, combine: Callable[..., Any]) -> Definition:
    """Combines the lower half with the upper until one lane is left. An odd last lane waits."""

    def emit(context: Any, builder: Any, value: Any) -> Any:
        count, waiting = vector.count, []
        while count > 1:
            if count % 2:
                waiting.append(builder.extract_element(value, INT32(count - 1)))
            count //= 2
            halves = (pick(builder, value, value, range(at, at + count)) for at in (0, count))
            value = combine(context, builder, *halves)
        first = builder.extract_element(value, INT32(0))
        return functools.reduce(functools.partial(combine, context, builder), waiting, first)

    return vector.dtype(vector), emit


@primitive
def sum_lanes(vector: Any) -> Definition:
    """The sum, as a tree whose shape depends on the lane count alone."""
    name = "fadd" if common(vector, kinds="fiu").kind == "f" else "add"
    return _fold(vector, lambda context, builder, a, b: getattr(builder, name)(a, b))


@primitive
def min_lanes(vector: Any) -> Definition:
    """The least lane. A NaN may hide other lanes, or be lost."""
    return _fold(vector, functools.partial(_extreme, "<", common(vector)))


@primitive
def max_lanes(vector: Any) -> Definition:
    """The greatest lane. A NaN may hide other lanes, or be lost."""
    return _fold(vector, functools.partial(_extreme, ">", common(vector)))


@primitive
def mask_bits(mask: Any) -> Definition:
    """A uint64 whose bit ``i`` is lane ``i``."""
    if common(mask, kinds="b").count > 64:
        raise TypingError(f"{mask} has more than 64 lanes")

    def emit(context: Any, builder: Any, value: Any) -> Any:
        return builder.zext(builder.bitcast(value, ir.IntType(mask.count)), ir.IntType(64))

    return types.uint64(mask), emit


@primitive
def any_lane(mask: Any) -> Definition:
    name = f"llvm.vector.reduce.or.{common(mask, kinds='b').suffix}"
    return types.boolean(mask), lambda _, builder, value: call(builder, name, ir.IntType(1), value)
