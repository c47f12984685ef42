"""Which distance a call asks for."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorwire.errors import InvalidArgumentError

NAMES = ("minkowski", "sqeuclidean", "cosine", "neg_dot")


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

    @property
    def of_differences(self) -> bool:
        """Whether it depends on ``x - y`` alone. The others are made of inner products."""
        return self.name in ("minkowski", "sqeuclidean")

    @property
    def euclidean(self) -> bool:
        """Whether it is the 2-norm of the difference, or its square."""
        return self.of_differences and self.p == 2

    @property
    def cost(self) -> int:
        """The rough time for one coordinate of one pair, in multiply-adds."""
        return 1 if self.p in (0, 1, 2, math.inf) else 16
