"""Finds the ops: the functions marked `op` in the ``plans`` module of each family's folder."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from tensorwire.arguments import Fields
from tensorwire.errors import InvalidArgumentError
from tensorwire_server import ops
from tensorwire_server.ops.plan import Plan

T = TypeVar("T")
Planner = TypeVar("Planner", bound=Callable[..., Plan])

_planners: dict[str, Callable[..., Plan]] = {}
_internal: dict[str, Callable[..., Plan]] = {}


def op(planner: Planner) -> Planner:
    """Registers an op under its function's name.

    The parameters are the request's fields: an `Operand` for a tensor, a lower-case word for an
    enum, a dict for a nested message. A field that is unset takes the parameter's default.
    """
    _planners[planner.__name__] = planner
    return planner


def internal(planner: Planner) -> Planner:
    """`op`, for a step that has no RPC, and that only the server itself puts in a call."""
    _internal[planner.__name__] = planner
    return planner


def _families() -> list[str]:
    found = pkgutil.iter_modules(ops.__path__, f"{ops.__name__}.")
    return [module.name for module in found if module.ispkg]


@functools.cache
def planners() -> Mapping[str, Callable[..., Plan]]:
    """Every op's planner, by name."""
    for family in _families():
        importlib.import_module(f"{family}.plans")
    return _planners


def examples() -> Iterator[tuple[str, Fields]]:
    """Small calls that between them reach every compiled kernel."""
    for family in _families():
        yield from importlib.import_module(f"{family}.examples").examples()


@functools.cache
def _required(planner: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(planner).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]


def plan(name: str, fields: Mapping[str, Any]) -> Plan:
    """Plans one call, or refuses it."""
    return call(_internal.get(name) or planners()[name], fields)


def call(planner: Callable[..., T], fields: Mapping[str, Any]) -> T:
    for parameter in _required(planner):
        if parameter not in fields:
            raise InvalidArgumentError(f"{parameter} is required")
    return planner(**fields)
