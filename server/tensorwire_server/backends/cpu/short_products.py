"""`simd.byte_products` in 16-bit lanes, which AVX2 does at twice the speed."""

from typing import Any

from numba import types
from numba.core.errors import TypingError

from tensorwire_server.backends.cpu.vector import (
    FEATURES,
    Definition,
    Vector,
    call,
    common,
    pick,
    primitive,
)

HAS_SHORT_PRODUCTS = "avx2" in FEATURES


@primitive
def short_products(sums: Any, unsigned: Any, signed: Any) -> Definition:
    """Adds to each of 64 int16 lanes the two products of the bytes in that lane of the other two.

    The lanes wrap, but the sum of the two products must itself fit in 16 bits.
    """
    vector = common(sums, unsigned, signed)
    if vector != Vector(types.int16, 64) or not HAS_SHORT_PRODUCTS:
        raise TypingError(f"expected 64 lanes of int16 on a CPU with AVX2, got {vector}")
    shorts, every_byte = Vector(types.int16, 16), Vector(types.int8, 32)

    def emit(context: Any, builder: Any, total: Any, *operands: Any) -> Any:
        def sixteen(at: int) -> Any:
            parts = (pick(builder, value, value, range(at, at + 16)) for value in operands)
            both = (builder.bitcast(part, every_byte.llvm) for part in parts)
            return call(builder, "llvm.x86.avx2.pmadd.ub.sw", shorts.llvm, *both)

        low, high = (pick(builder, sixteen(at), sixteen(at + 16), range(32)) for at in (0, 32))
        return builder.add(total, pick(builder, low, high, range(64)))

    return vector(vector, vector, vector), emit
