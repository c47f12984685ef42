"""A collection's vectors and queries: their default type, and the values that they may have."""

from collections.abc import Iterator

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import Location, Part
from tensorwire_server.core.spec import Array, DType, Spec
from tensorwire_server.ops.plan import Plan
from tensorwire_server.ops.registry import internal
from tensorwire_server.ops.rules import FLOAT32, FLOAT64

# So few features are usually coordinates, which need every digit and take little room. More are
# usually an embedding, which was float32 to begin with.
MAX_FLOAT64_DIM = 16


def default_dtype(metric: str, dim: int) -> DType:
    if metric == "bit_hamming":
        return np.dtype(np.uint8)
    return FLOAT64 if dim <= MAX_FLOAT64_DIM else FLOAT32


def check_finite(ctx: Context, name: str, vectors: Operand) -> None:
    """With NaN or infinity, a vector is no nearer to one row than to another."""
    if vectors.dtype.kind != "f":
        return
    tiles = ctx.tiles(vectors.shape[0], vectors.block_rows) if vectors.ndim == 2 else [None]
    for tile in tiles:
        block = vectors.part(ctx).read(tile)
        if not (finite := np.isfinite(block)).all():
            row = int(finite.argmin()) // block.shape[-1]
            raise InvalidArgumentError(
                f"{name} must be finite, got {block.flat[finite.argmin()]} "
                f"in row {row + (tile.start if tile else 0)}"
            )


def checking_bytes(vectors: Operand) -> int:
    """The scratch of `check_finite`: a flag for each value of a block, which may be read too."""
    flags = vectors.block_bytes // vectors.dtype.itemsize
    return flags if vectors.location is Location.HOST else flags + vectors.block_bytes


def differ_in_sign_only(metric: str, given: DType, stored: DType) -> bool:
    """Whether these are packed bits as int8 and as uint8, which a cast by value would refuse."""
    return metric == "bit_hamming" and {given.name, stored.name} == {"int8", "uint8"}


def as_stored(vectors: Part, metric: str, dtype: DType) -> Part:
    """Packed bits get the collection's type. Other vectors stay as they are, to be cast."""
    is_bits = differ_in_sign_only(metric, vectors.dtype, dtype)
    return _SameBits(vectors, dtype) if is_bits else vectors


@internal
def reinterpret(x: Operand, dtype: str) -> Plan:
    """The same bytes, as another type of the same size."""
    if x.location is Location.HOST:
        outputs = {"result": Spec(x.shape, np.dtype(dtype))}
        return Plan(outputs, lambda ctx: {"result": x.host(ctx).view(dtype)}, on_host=True)
    # Rows in a file stay there, and so count as none until the next step sees them.
    outputs = {"result": Spec((0, *x.shape[1:]), np.dtype(dtype))}

    def run(ctx: Context) -> dict[str, Part]:
        return {"result": _SameBits(x.part(ctx), np.dtype(dtype))}

    return Plan(outputs, run, reads_in_parts=x, bounded=outputs, on_host=True)


class _SameBits(Part):
    def __init__(self, part: Part, dtype: DType) -> None:
        super().__init__(part)
        self.dtype, self.location, self._part = dtype, part.location, part

    def read(self, rows: slice | Array | None = None) -> Array:
        return self._part.read(rows).view(self.dtype)

    def blocks(self, rows: Array | None = None) -> Iterator[Array]:
        """The part's own, which a file holds to its checksum."""
        return (block.view(self.dtype) for block in self._part.blocks(rows))
