"""Turns an argument into a tensor: a file, a member of one, standard input or a stored name."""

import re
from typing import Any

import click
import numpy as np

from tensorwire.arguments import as_array
from tensorwire.casting import cast
from tensorwire.cli import files, progress
from tensorwire.cli.flags import Decorator, Flag, flag_set
from tensorwire.cli.formats.options import DECIMAL_MARKS, DELIMITERS, ReadOptions
from tensorwire.cli.formats.source import Contents, Source
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.cli.server import Server, Tensor
from tensorwire.collection.plain import DECLARABLE
from tensorwire.results import StoredTensor

_ROW_LIST = re.compile(r"[0-9]{1,18}(-[0-9]{1,18})?(,[0-9]{1,18}(-[0-9]{1,18})?)*")


class Inputs:
    """Loads the inputs of one command."""

    def __init__(self, **options: Any) -> None:
        self._options = ReadOptions(**options)
        self._headers: dict[str, list[str]] = {}

    def load(self, server: Server, argument: str) -> Tensor:
        tensor: Tensor = self.table(server, argument).vectors
        return tensor

    def table(self, server: Server, argument: str, **options: Any) -> Contents:
        """`contents`, which of a stored tensor are only its vectors."""
        stored = argument.startswith("@") and Contents(server.stored(argument[1:]))
        found = stored or self.contents(argument, **options)
        typed = {*self._options.field_types} - {options.get("id")} if "fields" in options else ()
        for name in (*(options.get("fields") or ()), *typed):
            if name not in found.fields:
                raise CommandError(f"{files.label(argument)}: it has no field {quoted(name)}")
        return found

    def source(self, argument: str) -> Source:
        return files.source(argument, self._options)

    def contents(self, argument: str | Source, **options: Any) -> Contents:
        """A file, or standard input. ``options`` are those that only this command has."""
        file = self.source(argument) if isinstance(argument, str) else argument
        with progress.bar("reading"):
            contents = files.read(file.with_options(**options))
        source = file.label
        if self._options.columns is not None and not contents.names:
            progress.say(f"note: {source}: --columns does not apply to it, so all of it is read")
        names = self._headers[source] = [name.casefold() for name in contents.names]
        for other, theirs in self._headers.items():
            if names != theirs and sorted(names) == sorted(theirs) and not self._options.columns:
                problem = f"it has the columns of {other} in another order"
                raise CommandError(f"{source}: {problem}; name them with --columns")
        return contents._replace(vectors=as_array(source, "it", contents.vectors))

    def vector(self, server: Server, argument: str, dtype: type) -> Tensor:
        """A mask or row numbers, which a table may hold in one row or one column."""
        plain = Inputs(encoding=self._options.encoding)
        tensor = plain.load(server, argument)
        if isinstance(tensor, StoredTensor):
            if len(tensor.shape) == 1 and tensor.dtype == dtype:
                return tensor
            tensor = server.values(tensor)  # `put` stores a table as a matrix.
        flat = tensor.reshape(-1) if tensor.ndim == 2 and 1 in tensor.shape else tensor
        if flat.dtype == bool and dtype is not bool:
            raise CommandError(f"{argument}: it holds a mask, where row numbers are needed")
        return cast(f"the values of {argument}", flat, np.dtype(dtype))

    def rows(self, server: Server, argument: str, count: int) -> Tensor:
        """Numbers below ``count``: a list such as ``3,10-19``, or an input that holds them."""
        if not _ROW_LIST.fullmatch(argument):
            return self.vector(server, argument, np.int64)
        spans = []
        for item in argument.split(","):
            first, _, last = item.partition("-")
            if not int(first) <= int(last or first) < count:
                raise CommandError(f"rows {item} do not run upwards within the {count} rows")
            spans.append(np.arange(int(first), int(last or first) + 1))
        return np.concatenate(spans)


def _names(context: click.Context, parameter: click.Parameter, text: str) -> tuple[str, ...] | None:
    return None if text == "*" else tuple(filter(None, map(str.strip, text.split(","))))


def fields_option(default: str, verb: str) -> Decorator:
    usual = "all" if default else "none"
    help = f"The fields to {verb}: names, * for all, or '' for none. By default {usual}."
    return click.option("--fields", default=default, callback=_names, metavar="LIST", help=help)


def read_types(
    context: click.Context, parameter: click.Parameter, items: list[str]
) -> dict[str, str]:
    types = dict(item.rpartition("=")[::2] for item in items)
    if not all(name and kind in DECLARABLE for name, kind in types.items()):
        raise click.BadParameter(f"it must be NAME=TYPE, with one of {', '.join(DECLARABLE)}.")
    return types


input_flags = flag_set(
    "Input files",
    "inputs",
    Inputs,
    Flag(["--vector"], metavar="COLUMN", help="The column of lists that holds the vectors."),
    Flag(["--format"], type=click.Choice(list(files.FORMATS)), help="If no extension tells it."),
    Flag(["--columns"], metavar="LIST", help="Names, or numbers from 1, as in east,north or 2-5."),
    Flag(["--delimiter"], type=click.Choice(list(DELIMITERS)), help="What separates the cells."),
    Flag(["--decimal"], type=click.Choice(list(DECIMAL_MARKS)), help="The decimal mark."),
    Flag(["--header/--no-header"], default=None, help="Whether the first line names the columns."),
    Flag(["--comments/--no-comments"], default=None, help="Whether # starts a comment."),
    Flag(["--skip-missing"], is_flag=True, help="Leave out the rows whose vector is null."),
    Flag(["--skip-lines"], type=click.IntRange(0), default=0, help="Leave out this many lines."),
    Flag(["--encoding"], default="utf-8", metavar="NAME", help="If not UTF-8."),
    Flag(["--date-format"], metavar="FORMAT", help="Of times, as in %d/%m/%Y."),
    Flag(
        ["--field-type", "field_types"],
        multiple=True,
        callback=read_types,
        metavar="NAME=TYPE",
        help=f"A column's type: {', '.join(DECLARABLE)}.",
    ),
)
