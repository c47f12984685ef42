"""The `simd` primitives that touch memory."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError

from tensorwire_server.backends.cpu.vector import (
    INT32,
    REGISTER_BYTES,
    Definition,
    Vector,
    call,
    common,
    constant,
    of_numbers,
    primitive,
    vector_like,
)


def _address(context: Any, builder: Any, array: Any, value: Any, offset: Any, count: Any) -> Any:
    """Where ``count`` elements start. With bounds checking on, all must be in the array."""
    if not isinstance(array, types.Array) or array.layout != "C":
        raise TypingError(f"expected a C-contiguous array, got {array}")
    fields = context.make_array(array)(context, builder, value)
    if context.enable_boundscheck and count is not None:
        with builder.if_then(builder.icmp_signed(">", count, count.type(0))):
            for index in (offset, builder.add(offset, builder.sub(count, count.type(1)))):
                cgutils.do_boundscheck(context, builder, index, fields.nitems)
    return builder.gep(fields.data, [offset])


def _access(
    context: Any,
    builder: Any,
    array: Any,
    vector: Vector,
    value: Any,
    offset: Any,
    count: Any = None,
) -> tuple[Any, Any, Any]:
    """The pointer and alignment for a vector in memory, and the mask of its first ``count``."""
    mask, touched = None, offset.type(vector.count)
    if count is not None:
        count = call(builder, "llvm.smin.i64", count.type, count, touched)
        touched = call(builder, "llvm.smax.i64", count.type, count, count.type(0))
        index = vector.of(types.int32)
        limit = context.cast(builder, touched, types.intp, index)
        mask = builder.icmp_signed("<", constant(index, list(range(vector.count))), limit)
    address = _address(context, builder, array, value, offset, touched)
    return builder.bitcast(address, vector.llvm.as_pointer()), vector.bits // 8, mask


@primitive
def load(array: Any, offset: Any, width: Any = None) -> Definition:
    vector = of_numbers(vector_like(array, width))

    def emit(context: Any, builder: Any, value: Any, offset: Any, _: Any) -> Any:
        pointer, align, _ = _access(context, builder, array, vector, value, offset)
        return builder.load(pointer, align=align)

    return vector(array, types.intp, width), emit


@primitive
def load_first(array: Any, offset: Any, count: Any, width: Any = None) -> Definition:
    """Reads only the first ``count`` lanes, which may be none or more than all. The rest are 0."""
    vector = of_numbers(vector_like(array, width))

    def emit(context: Any, builder: Any, value: Any, offset: Any, count: Any, _: Any) -> Any:
        pointer, align, mask = _access(context, builder, array, vector, value, offset, count)
        name = f"llvm.masked.load.{vector.suffix}.p0"
        return call(builder, name, vector.llvm, pointer, INT32(align), mask, constant(vector, 0))

    return vector(array, types.intp, types.intp, width), emit


@primitive
def broadcast(array: Any, offset: Any, width: Any = None) -> Definition:
    """One element in every lane. Unlike indexing, it spends nothing on negative offsets."""
    vector = of_numbers(vector_like(array, width))

    def emit(context: Any, builder: Any, value: Any, offset: Any, _: Any) -> Any:
        address = _address(context, builder, array, value, offset, offset.type(1))
        return context.cast(builder, builder.load(address), vector.dtype, vector)

    return vector(array, types.intp, width), emit


def _stored(array: Any, vector: Any) -> Vector:
    if common(vector).dtype != array.dtype:
        raise TypingError(f"cannot store {vector} in {array}: convert it first")
    return of_numbers(vector)


@primitive
def store(array: Any, offset: Any, vector: Any) -> Definition:
    def emit(context: Any, builder: Any, value: Any, offset: Any, values: Any) -> None:
        pointer, align, _ = _access(context, builder, array, vector, value, offset)
        builder.store(values, pointer, align=align)

    return types.none(array, types.intp, _stored(array, vector)), emit


@primitive
def store_first(array: Any, offset: Any, count: Any, vector: Any) -> Definition:
    """Writes only the first ``count`` lanes. Slow on some CPUs, so keep it for tails."""

    def emit(context: Any, builder: Any, value: Any, offset: Any, count: Any, values: Any) -> None:
        pointer, align, mask = _access(context, builder, array, vector, value, offset, count)
        name = f"llvm.masked.store.{vector.suffix}.p0"
        call(builder, name, ir.VoidType(), values, pointer, INT32(align), mask)

    return types.none(array, types.intp, types.intp, _stored(array, vector)), emit


@primitive
def stream(array: Any, offset: Any, vector: Any) -> Definition:
    """A store that passes the caches by. Call `fence` after the last one.

    The address must be a multiple of `REGISTER_BYTES`: see `until_aligned`.
    """

    def emit(context: Any, builder: Any, value: Any, offset: Any, values: Any) -> None:
        pointer, _, _ = _access(context, builder, array, vector, value, offset)
        instruction = builder.store(values, pointer, align=REGISTER_BYTES)
        instruction.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))

    return types.none(array, types.intp, _stored(array, vector)), emit


@primitive
def fence() -> Definition:
    """Makes what `stream` wrote visible to other threads."""
    return types.none(), lambda context, builder: builder.fence("seq_cst")


@primitive
def until_aligned(array: Any, offset: Any) -> Definition:
    """The number of elements from ``offset`` to the next address that `stream` takes."""

    def emit(context: Any, builder: Any, value: Any, offset: Any) -> Any:
        word = offset.type
        address = builder.ptrtoint(_address(context, builder, array, value, offset, None), word)
        gap = builder.and_(builder.neg(address), word(REGISTER_BYTES - 1))
        return builder.udiv(gap, word(array.dtype.bitwidth // 8))

    return types.intp(array, types.intp), emit


@primitive
def prefetch(array: Any, offset: Any) -> Definition:
    """Asks for the cache line at ``offset``, which may lie outside the array."""

    def emit(context: Any, builder: Any, value: Any, offset: Any) -> None:
        address = _address(context, builder, array, value, offset, None)
        read, all_levels, data = INT32(0), INT32(3), INT32(1)
        address = builder.bitcast(address, cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, all_levels, data)

    return types.none(array, types.intp), emit


@primitive
def barrier() -> Definition:
    """Emits nothing, but LLVM moves no load across it, and does not unroll the loop around it.

    Either would make a loop that already fills the registers spill them.
    """

    def emit(context: Any, builder: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return types.none(), emit
