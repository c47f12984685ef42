"""Which distance a call asks for."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.spec import Spec

NAMES = ("minkowski", "sqeuclidean", "cosine", "neg_dot", "bit_hamming")
# Kernels count a row's bits in 32-bit integers.
MAX_BIT_ROW_BYTES = 1 << 28
# Words of 8 and 16 bits give float32, which holds every count only up to 2^24.
MAX_NARROW_BIT_ROW_BYTES = 1 << 21


@dataclass(frozen=True)
class Metric:
    """A p-norm is NaN wherever a difference is, as in infinity less infinity, at p = 0 too."""

    # One of NAMES.
    name: str
    # From 0 to infinity for minkowski, and 2 for the others.
    p: float = 2.0

    @classmethod
    def parse(cls, metric: str, p: float | None) -> Metric:
        """Checks a request's ``metric`` and ``p``."""
        if metric not in NAMES:
            raise InvalidArgumentError(f"metric must be one of {', '.join(NAMES)}, got {metric!r}")
        if p is None:
            return cls(metric)
        if metric != "minkowski":
            raise InvalidArgumentError(
                f"p goes only with metric 'minkowski', got p={p} with {metric!r}"
            )
        if not p >= 0:
            raise InvalidArgumentError(f"p must be from 0 to infinity, got {p}")
        return cls(metric, float(p))

    def check_rows(self, **operands: Spec | None) -> None:
        """Bits need one type of packed words, since no conversion would keep their meaning."""
        if not self.of_bits:
            return
        given = {name: rows for name, rows in operands.items() if rows is not None}
        for name, rows in given.items():
            if rows.dtype.kind != "u" and rows.dtype != "int8":
                raise InvalidArgumentError(
                    f"{name} must be int8, uint8, uint16, uint32 or uint64 for metric "
                    f"'bit_hamming', got {rows.dtype}"
                )
            limit = MAX_BIT_ROW_BYTES if rows.dtype.itemsize > 2 else MAX_NARROW_BIT_ROW_BYTES
            if (size := rows.shape[-1] * rows.dtype.itemsize) > limit:
                raise InvalidArgumentError(
                    f"a row of {name} may have {limit} bytes of {rows.dtype} for metric "
                    f"'bit_hamming', got {size}"
                )
        if len(set(types := [rows.dtype.name for rows in given.values()])) > 1:
            raise InvalidArgumentError(
                f"{' and '.join(given)} must have the same type for metric 'bit_hamming', "
                f"got {' and '.join(types)}"
            )

    @property
    def of_bits(self) -> bool:
        """Whether it reads rows as packed bits, which must never be converted to floats."""
        return self.name == "bit_hamming"

    @property
    def of_differences(self) -> bool:
        """Whether it depends on ``x - y`` alone, as a p-norm does."""
        return self.name in ("minkowski", "sqeuclidean")

    @property
    def euclidean(self) -> bool:
        """Whether it is the 2-norm of the difference, or its square."""
        return self.of_differences and self.p == 2

    @property
    def cost(self) -> int:
        """The rough time for one coordinate of one pair, in multiply-adds."""
        return 1 if self.p in (0, 1, 2, math.inf) else 16
