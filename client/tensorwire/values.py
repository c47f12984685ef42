"""What a pipeline's steps give while they are recorded: stand-ins for results yet to come."""

from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from tensorwire.arguments import TensorLike
from tensorwire.errors import InvalidArgumentError
from tensorwire.options import Combination
from tensorwire.results import Array

T = TypeVar("T", covariant=True)


class Recorder(Protocol):
    def combine(self, x: TensorLike, y: TensorLike, how: Combination) -> "Value": ...


@dataclass(frozen=True, eq=False, repr=False)
class Deferred(Generic[T]):
    """An output of a step. Pass it to the pipeline's ``run`` to get it."""

    pipeline: Recorder
    step: int
    name: str

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} of step {self.step}>"

    def __array__(self) -> Array:
        raise InvalidArgumentError(
            f"{self!r} has no elements until its pipeline runs; ask run() for them"
        )


class Value(Deferred[Array]):
    """A tensor that a step will give. Later steps take it wherever they take a tensor."""

    # Makes NumPy leave ``array + value`` to the methods below.
    __array_ufunc__: Any = None

    def __add__(self, other: TensorLike) -> "Value":
        return self.pipeline.combine(self, other, "add")

    def __radd__(self, other: TensorLike) -> "Value":
        return self.pipeline.combine(other, self, "add")

    def __sub__(self, other: TensorLike) -> "Value":
        return self.pipeline.combine(self, other, "subtract")

    def __rsub__(self, other: TensorLike) -> "Value":
        return self.pipeline.combine(other, self, "subtract")

    def __mul__(self, other: TensorLike) -> "Value":
        return self.pipeline.combine(self, other, "multiply")

    def __rmul__(self, other: TensorLike) -> "Value":
        return self.pipeline.combine(other, self, "multiply")

    def __truediv__(self, other: TensorLike) -> "Value":
        return self.pipeline.combine(self, other, "divide")

    def __rtruediv__(self, other: TensorLike) -> "Value":
        return self.pipeline.combine(other, self, "divide")

    def __neg__(self) -> "Value":
        return self.pipeline.combine(self, -1, "multiply")

    def __bool__(self) -> bool:
        raise InvalidArgumentError(f"{self!r} is neither true nor false until its pipeline runs")
