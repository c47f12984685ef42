"""The range check that every index passes before a kernel or a write uses it."""

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.spec import Array, Spec


def check_integers(name: str, spec: Spec) -> None:
    """An empty list has no type of its own, so any will do."""
    if spec.dtype.kind not in "iu" and spec.size:
        raise InvalidArgumentError(f"{name} must hold integers, got {spec.dtype}")


def check_range(name: str, indices: Array, count: int) -> None:
    """Refuses ``indices`` unless all are in ``range(count)``."""
    for extreme in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not 0 <= extreme < count:
            raise InvalidArgumentError(f"{name} must be in [0, {count}), got {extreme}")
