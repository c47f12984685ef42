"""What a reader is given, and what it gives back."""

import gzip
import io
import itertools
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import click

from tensorwire.cli import stopping
from tensorwire.cli.formats.options import ReadOptions
from tensorwire.cli.problem import CommandError, listed, quoted
from tensorwire.results import Array

# Text has none of these bytes, unless it is UTF-16, which starts with a byte-order mark.
_BINARY = re.compile(rb"(?!\xff\xfe|\xfe\xff).*[\x00-\x08\x0e-\x19]", re.DOTALL)

# The start of a text file that settles its layout. The rest is only streamed.
SAMPLE_LINES = 1000

# A line's number, from 1, and its text.
Line = tuple[int, str]


class Contents(NamedTuple):
    # An array, or for an input like @NAME a stored tensor.
    vectors: Any
    # Ids and fields are Arrow columns, with a value for each row of the file.
    ids: Any = None
    fields: Mapping[str, Any] = {}
    # Of the vectors' columns, if the file is a table.
    names: Sequence[str] = ()
    # The file's row of each vector, if ``--skip-missing`` left some out.
    rows: Array | None = None
    # If the file is text, the line on which each of its rows starts.
    lines: Array | None = None


class Source(NamedTuple):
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

    @property
    def extension(self) -> str:
        name = self.path.name.lower() if self.path else ""
        return Path(name.removesuffix(".gz")).suffix

    def text(self, encoding: str) -> io.TextIOWrapper:
        opener: Any = gzip.open if self.compressed else click.open_file
        return io.TextIOWrapper(opener(self.path or "-", "rb"), encoding, newline="")

    def lines(self, *, blank: bool = False) -> Iterator[Line]:
        """The lines after ``--skip-lines``, each with the line end that it has."""
        encoding = re.sub(r"(?i)^utf-?8$", "utf-8-sig", self.options.encoding)
        try:
            with self.text(encoding) as text:
                lines = itertools.islice(enumerate(text, 1), self.options.skip_lines, None)
                yield from lines if blank else (line for line in lines if not line[1].isspace())
        except UnicodeError as error:
            if _BINARY.match(data := getattr(error, "object", b"")):
                raise CommandError("it is binary, and its extension names no such format") from None
            name = encoding.removesuffix("-sig").upper()
            is_marked = data[:2] in (b"\xff\xfe", b"\xfe\xff") and name != "UTF-16"
            fix = "--encoding utf-16" if is_marked else "--encoding, such as cp1252"
            raise CommandError(f"it is not {name} text; pass {fix}") from None

    def with_options(self, **changes: Any) -> "Source":
        return self._replace(options=self.options._replace(**changes))

    @contextmanager
    def plain_file(self) -> Iterator[Path]:
        """The file, or a temporary one unpacked from it. A mapping of that outlasts its name."""
        assert self.path is not None
        if not self.compressed:
            yield self.path
            return
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            stopping.cleanups.append(lambda: shutil.rmtree(folder, ignore_errors=True))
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
