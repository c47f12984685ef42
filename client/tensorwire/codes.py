"""Bit codes: the path through a tree of classes that each sample takes."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from tensorwire.arguments import Fields, TensorLike
from tensorwire.errors import InvalidArgumentError

Table = TypeVar("Table", covariant=True)


class Paths(NamedTuple, Generic[Table]):
    """A path per row: its nodes, ended by the first negative one, and the bit taken at each."""

    path_table: Table
    path_code: Table


@dataclass(frozen=True)
class SimpleCode:
    """Labels in the complete binary tree of ``num_classes`` leaves."""

    labels: TensorLike
    num_classes: int


@dataclass(frozen=True)
class CustomCode:
    """A path per sample, as two integer tables of one shape."""

    path_table: TensorLike
    path_code: TensorLike


@dataclass(frozen=True)
class ClassCode:
    """Labels in a tree that has a path per class, so that its tables can be stored once."""

    labels: TensorLike
    paths: Paths[TensorLike]


Code: TypeAlias = SimpleCode | CustomCode | ClassCode


def paths_fields(op: str, paths: Any) -> Fields:
    """``paths`` as the fields of a ``Paths`` message."""
    if not isinstance(paths, tuple) or len(paths) != 2:
        raise InvalidArgumentError(f"{op}: paths must be a Paths, got {type(paths).__name__}")
    return {"path_table": paths[0], "path_code": paths[1]}


def code_fields(op: str, code: Code) -> Fields:
    """``code`` as the fields of a ``Code`` message."""
    match code:
        case SimpleCode(labels, num_classes):
            return {"simple": {"labels": labels, "num_classes": num_classes}}
        case CustomCode(path_table, path_code):
            return {"custom": paths_fields(op, (path_table, path_code))}
        case ClassCode(labels, paths):
            return {"by_class": {"labels": labels, "paths": paths_fields(op, paths)}}
    raise InvalidArgumentError(
        f"{op}: code must be a SimpleCode, CustomCode or ClassCode, got {type(code).__name__}"
    )
