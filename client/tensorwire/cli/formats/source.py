"""What a reader is given, and what it gives back."""

import gzip
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import click

from tensorwire.cli.formats.options import ReadOptions
from tensorwire.cli.problem import CommandError, listed, quoted
from tensorwire.results import Array


@dataclass(frozen=True)
class Contents:
    vectors: Array
    # Ids and fields are Arrow columns, or lists if the file is text.
    ids: Any = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    # Whether those lists hold cells, which are strings whatever they stand for.
    cells: bool = False
    # Of the vectors' columns, if they are a table's and it has a header.
    names: Sequence[str] = ()


@dataclass(frozen=True)
class Source:
    # For messages: the argument as it was typed.
    label: str
    # None is standard input.
    path: Path | None
    # The tensor to take from a file of several.
    member: str | None
    options: ReadOptions

    @property
    def compressed(self) -> bool:
        return self.path is not None and self.path.suffix.lower() == ".gz"

    def text(self) -> IO[str]:
        if self.path is not None and self.compressed:
            return gzip.open(self.path, "rt", encoding=self.options.encoding)
        return click.open_file(self.path or "-", encoding=self.options.encoding)

    def lines(self) -> Iterator[tuple[int, str]]:
        """The lines that are not blank or skipped, with their numbers."""
        with self.text() as text:
            for number, line in enumerate(text, 1):
                if number > self.options.skip_lines and not line.isspace():
                    yield number, line

    @contextmanager
    def plain_file(self) -> Iterator[Path]:
        """The file, or a temporary one unpacked from it. A mapping of that outlasts its name."""
        assert self.path is not None
        if not self.compressed:
            yield self.path
            return
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            plain = Path(folder, self.path.stem)
            with gzip.open(self.path) as packed, plain.open("wb") as file:
                shutil.copyfileobj(packed, file)
            yield plain

    def choose(self, names: Iterable[str]) -> str:
        """The member that the argument names, or the only one."""
        names, member = sorted(names), self.member
        if member in names or (member is None and len(names) == 1):
            return member or names[0]
        if not names:
            raise CommandError("it holds no tensor")
        if member is None:
            raise CommandError(f"it holds {listed(names)}; pick one, as in {self.path}:{names[0]}")
        raise CommandError(f"it holds no tensor named {quoted(member)}, only {listed(names)}")
