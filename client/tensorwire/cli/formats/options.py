"""What the user says about the files of one command."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tensorwire.cli.problem import CommandError, listed, quoted

# By their names in ``--delimiter``, and in the order in which they are looked for. A comma may
# be a decimal mark, and a space may pad any other delimiter, so those come last.
DELIMITERS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
DECIMAL_MARKS = {"point": ".", "comma": ","}
# What pandas calls an index without a name, in CSV and in Parquet.
_PANDAS_INDEX = re.compile(r"|__index_level_\d+__")


class ReadOptions(NamedTuple):
    """None leaves the matter to the file."""

    format: str | None = None
    vector: str | None = None
    columns: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    comments: bool | None = None
    skip_lines: int = 0
    skip_missing: bool = False
    encoding: str = "utf-8"
    id: str | None = None
    # The columns to read beside the vectors and ids. None is all the others.
    fields: tuple[str, ...] | None = ()
    date_format: str | None = None
    # By column: the types of ``--field-type``, and those that the collection has already.
    field_types: Mapping[str, str] = {}
    stored_types: Mapping[str, str] = {}
    # Of the collection that the vectors are for.
    dim: int | None = None

    @property
    def picked(self) -> list[str]:
        return [item.strip() for item in self.columns.split(",")] if self.columns else []

    @property
    def named(self) -> list[str]:
        """The columns that the options name."""
        return list(filter(None, [self.id, self.vector, *self.picked, *(self.fields or ())]))

    def vector_column(
        self, names: Sequence[str], lists: list[str], length: Callable[[str], int | None]
    ) -> str:
        """``--vector``, or else the only one of ``lists``, the columns of lists of numbers.

        Beside a collection's vectors there may be fields, which the first list's ``length`` tells.
        """
        if self.vector is None and self.dim and len(lists) > 1:
            fields = {**self.stored_types, **self.field_types}.keys() - {"vector"}
            lists = [n for n in lists if n not in fields and length(n) == self.dim] or lists
        if self.vector in lists or (self.vector is None and len(lists) == 1):
            return self.vector or lists[0]
        if not lists:
            raise CommandError(f"none of its columns, {listed(names)}, holds lists of numbers")
        if self.vector is None:
            raise CommandError(f"{listed(lists)} all hold lists of numbers; pick one with --vector")
        raise CommandError(f"it has no lists named {quoted(self.vector)}, only {listed(lists)}")

    def label_columns(self, names: Sequence[str], vectors: Sequence[str]) -> dict[str, str]:
        """The file's names of the ids and the fields, by the names that the command has."""
        wanted = self.fields
        if wanted is None:
            wanted = tuple(n for n in names if not (n in vectors or _PANDAS_INDEX.fullmatch(n)))
        found = {name: name for name in names if name == self.id or name in wanted}
        if self.id == "index" and self.id not in names:
            found.update(("index", name) for name in names[::-1] if _PANDAS_INDEX.fullmatch(name))
        if repeated := [name for name in found.values() if names.count(name) > 1]:
            raise CommandError(f"several columns are named {quoted(repeated[0])}")
        return found
