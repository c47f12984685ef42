"""Picks the version of a kernel for the running back end."""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeAlias, TypeVar

from tensorwire_server.core.context import Context

P = ParamSpec("P")
R = TypeVar("R")
Version: TypeAlias = Callable[Concatenate[Context, P], R]


class Overridable(Generic[P, R]):
    """Array code that serves every back end but those with an override of their own."""

    def __init__(self, default: Version[P, R], modules: dict[str, str]) -> None:
        functools.update_wrapper(self, default)
        self.default = default
        self.name = f"{default.__module__}.{default.__name__}"
        package = default.__module__.rpartition(".")[0]
        # Named and not imported, since Numba is optional and slow to load.
        self.modules = {b: importlib.util.resolve_name(m, package) for b, m in modules.items()}
        self._overrides: dict[str, Version[P, R]] = {}
        self._imported: set[str] = set()

    def __call__(self, ctx: Context, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.version(ctx.backend.kernels)(ctx, *args, **kwargs)

    def version(self, backend: str) -> Version[P, R]:
        """The function that ``backend`` runs."""
        module = self.modules.get(backend)
        if module is None:
            return self.default
        # An override is registered before the rest of its module has run. So every thread goes
        # through the import, which waits for another's, until one has seen it end.
        if module not in self._imported:
            importlib.import_module(module)
            self._imported.add(module)
        if module not in self._overrides:
            raise LookupError(f"{module} has no override of {self.name}")
        return self._overrides[module]

    def register(self, override: Version[P, R]) -> Version[P, R]:
        if override.__module__ not in self.modules.values():
            raise LookupError(f"{self.name} does not name {override.__module__} as an override")
        if _parameters(override) != _parameters(self.default):
            raise TypeError(f"{override.__module__} must take the parameters of {self.name}")
        self._overrides[override.__module__] = override
        return override


def kernel(**modules: str) -> Callable[[Version[P, R]], Overridable[P, R]]:
    """Marks array code, and names the module of each override, as in ``numba=".on_numba"``."""
    return lambda default: Overridable(default, modules)


def overrides(target: Overridable[P, R]) -> Callable[[Version[P, R]], Version[P, R]]:
    """Marks a back end's own version of ``target``. mypy compares their types."""
    return target.register


def _parameters(function: Callable[..., Any]) -> list[tuple[str, Any, Any]]:
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
