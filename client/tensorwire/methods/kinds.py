"""How one method serves the blocking client, the asyncio client and a pipeline.

A method hands its fields to ``_perform``, and returns what that gives: the answer, a coroutine of
it, or a stand-in for it. The decorators leave the function as it is, and tell type checkers which.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from tensorwire.arguments import Fields
from tensorwire.options import Progress

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
V = TypeVar("V", covariant=True)

_methods: set[object] = set()


class Methods(ABC):
    @abstractmethod
    def _perform(
        self,
        op: str,
        fields: Fields,
        answer: Callable[..., R],
        timeout: float | None,
        progress: Progress | None = None,
    ) -> R:
        """Runs ``op`` on its request's fields, and calls ``answer`` with its outputs by name."""


class Awaiting:
    """A class whose ``_perform`` gives a coroutine. Its methods become coroutine functions."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in dir(cls):
            if callable(function := getattr(cls, name, None)) and function in _methods:
                setattr(cls, name, _awaiting(function))


class Recording:
    """A class whose ``_perform`` gives stand-ins."""


class Method(Protocol[P, R, V]):
    """A method that gives an ``R``, or as a step of a pipeline a ``V``."""

    @overload
    def __get__(self, instance: None, owner: Any, /) -> Callable[..., Any]: ...
    @overload
    def __get__(self, instance: Awaiting, owner: Any, /) -> Callable[P, Coroutine[Any, Any, R]]: ...
    @overload
    def __get__(self, instance: Recording, owner: Any, /) -> Callable[P, V]: ...
    @overload
    def __get__(self, instance: object, owner: Any, /) -> Callable[P, R]: ...


def method(function: Callable[Concatenate[Any, P], R]) -> Method[P, R, Any]:
    """Marks a method that makes a call."""
    _methods.add(function)
    return cast(Method[P, R, Any], function)


def step(stand_in: type[V]) -> Callable[[Callable[Concatenate[Any, P], R]], Method[P, R, V]]:
    """`method`, for one that a pipeline has too, where it gives a ``stand_in``."""
    return method


def nothing() -> None:
    """The answer of a call that has no outputs."""


def _awaiting(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    async def awaiting(*arguments: Any, **options: Any) -> Any:
        return await function(*arguments, **options)

    return awaiting
