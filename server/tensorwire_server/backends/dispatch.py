"""Picks the kernel for the running back end."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from tensorwire_server.backends.context import Context

P = ParamSpec("P")
R = TypeVar("R")


def kernel(default: Callable[Concatenate[Context, P], R]) -> Callable[Concatenate[Context, P], R]:
    """Marks array code, in a module named ``*on_numpy``, that a back end may override.

    The override is the function of the same name in the sibling ``*on_numba`` or ``*on_cuda``,
    which is imported on first use. Without one, the array code serves that back end too.
    """

    @functools.cache
    def version(backend: str) -> Any:
        sibling = default.__module__.removesuffix("numpy") + backend
        if backend == "numpy" or importlib.util.find_spec(sibling) is None:
            return default
        return getattr(importlib.import_module(sibling), default.__name__, default)

    @functools.wraps(default)
    def dispatch(ctx: Context, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = version(ctx.backend.name)(ctx, *args, **kwargs)
        return result

    return dispatch
