"""Turns an argument into a tensor: a file, a member of one, standard input or a stored name."""

import re
from typing import Any

import click
import numpy as np

from tensorwire.arguments import as_array
from tensorwire.casting import cast
from tensorwire.cli import files, progress
from tensorwire.cli.flags import Flag, flag_set
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.cli.server import Server, Tensor
from tensorwire.cli.tables.options import DECIMAL_MARKS, DELIMITERS, TableOptions
from tensorwire.cli.tables.read import read_table
from tensorwire.paths import user_path
from tensorwire.results import Array, StoredTensor

_MEMBER = re.compile(r"(.*\.(?:npz|safetensors)):(.+)", re.IGNORECASE)
_ROW_LIST = re.compile(r"[0-9]{1,18}(-[0-9]{1,18})?(,[0-9]{1,18}(-[0-9]{1,18})?)*")


class Inputs:
    """Loads the inputs of one command."""

    def __init__(self, **options: Any) -> None:
        self._options = TableOptions(**options)
        self._headers: dict[str, list[str]] = {}

    def load(self, server: Server, argument: str) -> Tensor:
        if argument.startswith("@"):
            return server.stored(argument[1:])
        return self.read(argument)

    def read(self, argument: str) -> Array:
        """A file, or a table on standard input."""
        source = "standard input" if argument == "-" else argument
        named = _MEMBER.fullmatch(argument)
        path, member = (user_path(named[1]), named[2]) if named else (user_path(argument), None)
        if argument != "-" and not path.exists():
            hint = f"; a stored tensor is written @{argument}" if argument.isidentifier() else ""
            raise CommandError(f"{path}: no such file{hint}")
        kind = path.suffix.lower()
        try:
            with progress.bar("reading"):
                if kind not in files.READERS:
                    return self._table("-" if argument == "-" else str(path), source)
                try:
                    array = files.READERS[kind](path, member)
                except files.UNREADABLE as error:
                    raise CommandError(f"it cannot be read as {kind}: {error}") from None
        except CommandError as error:
            raise CommandError(f"{source}: {error}") from None
        if self._options.columns is not None:
            progress.say(f"note: {source}: --columns is for text tables, so all of it is read")
        return as_array(source, "it", array)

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
                raise CommandError(
                    f"rows {item} do not run upwards within the {count} rows, from 0"
                )
            spans.append(np.arange(int(first), int(last or first) + 1))
        return np.concatenate(spans)

    def _table(self, argument: str, source: str) -> Array:
        encoding = self._options.encoding
        try:
            with click.open_file(argument, encoding=encoding) as text:
                values, names = read_table(text, self._options, source)
        except UnicodeError:
            raise CommandError(
                f"it is not {encoding.removesuffix('-sig').upper()} text; save it as UTF-8 CSV, "
                "or pass --encoding, such as utf-16 or cp1252"
            ) from None
        names = [name.casefold() for name in names]
        for other, theirs in self._headers.items():
            if names != theirs and sorted(names) == sorted(theirs) and not self._options.columns:
                raise CommandError(
                    f"it has the columns of {other} in another order; name them with --columns"
                )
        self._headers[source] = names
        return values


def _encoding(context: click.Context, parameter: click.Parameter, name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise click.BadParameter(f"{quoted(name)} is no text encoding.") from None
    return TableOptions.encoding if name.lower() in ("utf8", "utf-8") else name


input_flags = flag_set(
    "Text tables",
    "inputs",
    Inputs,
    Flag(["--columns"], metavar="LIST", help="Names, or numbers from 1, as in east,north or 2-5."),
    Flag(["--delimiter"], type=click.Choice(list(DELIMITERS)), help="What separates the cells."),
    Flag(["--decimal"], type=click.Choice(list(DECIMAL_MARKS)), help="The decimal mark."),
    Flag(["--header/--no-header"], default=None, help="Whether the first line names the columns."),
    Flag(
        ["--skip-lines"],
        type=click.IntRange(0),
        default=0,
        metavar="N",
        help="Leave out the first N lines.",
    ),
    Flag(["--encoding"], default="utf-8", callback=_encoding, metavar="NAME", help="If not UTF-8."),
)
