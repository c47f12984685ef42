"""Copies a table without some of its rows. It is read again, so that nothing else changes."""

import gzip
import io
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from tensorwire.cli import files, progress
from tensorwire.cli.formats.source import Contents, Source
from tensorwire.cli.problem import CommandError
from tensorwire.results import Array

# The extensions that a copy may have, by the reader of the table. Only these hold all of it.
_EXTENSIONS = {
    "formats.arrow:parquet": (".parquet", ".parq", ".pq"),
    "formats.arrow:ipc": (".arrow", ".arrows", ".feather", ".parquet"),
    "formats.json_lines:read": (".jsonl", ".ndjson"),
    "formats.words:read": (".vec", ".txt"),
    "tables.read:read": (".csv", ".tsv", ".txt"),
}


def extensions(source: Source) -> tuple[str, ...]:
    """Those of a copy of ``source``, or none if it is a bare tensor."""
    usual = _EXTENSIONS.get(files.reader(source), ())
    if not usual or ".parquet" in usual:
        return usual
    # Lines are copied as they are, so the name must not promise another delimiter.
    is_named = source.extension in (".csv", ".tsv")
    plain = dict.fromkeys(filter(None, (source.extension, *(() if is_named else usual))))
    return (*plain, *(f"{each}.gz" for each in plain))


def version(source: Source) -> list[tuple[int, int]]:
    """Differs once the file has been written to, or any file of the folder."""
    assert source.path is not None
    paths = sorted(source.path.rglob("*")) if source.path.is_dir() else [source.path]
    return [(path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()]


def copy(source: Source, contents: Contents, removed: Array, file: IO[bytes], kind: str) -> None:
    """``contents`` are those of ``source``, and ``removed`` are rows of the file, in order."""
    with progress.bar("writing", " rows") as report:
        count = max(len(contents.vectors), removed.max(initial=0))

        def passed(rows: int) -> None:
            report(rows, max(rows, count))

        if contents.lines is None:
            from tensorwire.cli.formats import arrow_copy

            arrow_copy.write(source, removed, file, kind, passed)
            return
        packed: Any = gzip.GzipFile("", "wb", fileobj=file) if kind.endswith(".gz") else file
        with io.TextIOWrapper(packed, source.options.encoding, newline="") as text:
            text.writelines(_kept_lines(source, contents.lines, removed, passed))


def _kept_lines(
    source: Source, starts: Array, removed: Array, passed: Callable[[int], None]
) -> Iterator[str]:
    """``starts`` has the first line of each row. Titles, comments and empty lines all stay."""
    is_removed = np.zeros(len(starts), bool)
    is_removed[removed] = True
    has_counts = files.reader(source) == "formats.words:read"
    has_cells = files.is_text_table(source)
    # A quoted cell may have line ends. So after an odd quote in a removed row, lines are held: they
    # were that cell's if another quote ends it, and stay if the next row comes first, as after 5".
    row, has_odd_quote = 0, False
    held: list[str] = []
    with files.naming_errors(source), source.text(source.options.encoding) as lines:
        for number, line in enumerate(lines, 1):
            is_odd = has_cells and line.count('"') % 2 == 1
            if row < len(starts) and number == starts[row]:
                yield from held
                held, has_odd_quote = [], is_odd and is_removed[row]
                yield "\ufeff" * (number == 1 and line[0] == "\ufeff") if is_removed[row] else line
                passed(row := row + 1)
            elif has_odd_quote and is_odd:
                held, has_odd_quote = [], False
            elif has_odd_quote:
                held.append(line)
            elif has_counts and not row and number > source.options.skip_lines:
                yield re.sub(r"\d+", str(len(starts) - len(removed)), line, count=1)
            else:
                yield line
    yield from held


def check_unchanged(source: Source, before: list[tuple[int, int]]) -> None:
    if version(source) != before:
        raise CommandError(f"{source.label} changed while it was in use; run the command again")
