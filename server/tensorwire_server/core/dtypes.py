"""The one table of element types, for kernels that learn an array's type only when they run."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tensorwire_server.core.spec import DType


class ElementType(NamedTuple):
    # What stands for the type in a kernel's arguments. It is the type's number on the wire too.
    code: int
    # Its name in CUDA kernels.
    c_name: str


TYPES: dict[DType, ElementType] = {
    np.dtype(np.bool_): ElementType(1, "bool"),
    np.dtype(np.int8): ElementType(2, "i8"),
    np.dtype(np.int16): ElementType(3, "i16"),
    np.dtype(np.int32): ElementType(4, "i32"),
    np.dtype(np.int64): ElementType(5, "i64"),
    np.dtype(np.uint8): ElementType(6, "u8"),
    np.dtype(np.uint16): ElementType(7, "u16"),
    np.dtype(np.uint32): ElementType(8, "u32"),
    np.dtype(np.uint64): ElementType(9, "u64"),
    np.dtype(np.float16): ElementType(10, "f16"),
    np.dtype(np.float32): ElementType(11, "float"),
    np.dtype(np.float64): ElementType(12, "double"),
}


def type_code(dtype: DTypeLike) -> int:
    return TYPES[np.dtype(dtype)].code
