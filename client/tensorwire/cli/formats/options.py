"""What the user says about the files of one command."""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass

# By their names in ``--delimiter``, and in the order in which they are looked for. A comma may
# be a decimal mark, and a space may pad any other delimiter, so those come last.
DELIMITERS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
DECIMAL_MARKS = {"point": ".", "comma": ","}
# What pandas calls an index without a name, in CSV and in Parquet.
_PANDAS_INDEX = re.compile(r"|__index_level_\d+__")


@dataclass(frozen=True)
class ReadOptions:
    """None leaves the matter to the file."""

    format: str | None = None
    vector: str | None = None
    id: str | None = None
    # The columns to read beside the vectors and ids. None is all the others.
    fields: tuple[str, ...] | None = ()
    columns: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_lines: int = 0
    encoding: str = "utf-8-sig"

    def field_names(self, names: Iterable[str], used: Container[str | None]) -> list[str]:
        """Which of a file's columns are fields, where ``used`` are its ids and vectors."""
        if self.fields is not None:
            return [name for name in names if name in self.fields]
        return [name for name in names if name not in used and not _PANDAS_INDEX.fullmatch(name)]
