"""Splits a table's lines into cells, leaving out empty rows and comments."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tensorwire.cli.problem import CommandError
from tensorwire.cli.tables.options import DELIMITERS, TableOptions

# The start of a file that settles its delimiter and its layout. The rest is only streamed.
SAMPLE_LINES = 200

# A number in any notation, or a stand-in for one. A row that holds one is never a header.
_VALUE = re.compile(
    r"\W*\d[\d\W]*(e[-+]?\d+)?|[-+]?(nan|inf|infinity)|n/?a|null|none|#n/a|#[a-z/0]+[!?]",
    re.IGNORECASE,
)
_QUOTED = re.compile(r'"[^"]*"')
_TRAILING_COMMENT = re.compile(r'\s#\s[^"]*$')
_SPACED_DECIMAL_COMMAS = re.compile(r"\s*(-?\d+(,\d+)? +)*-?\d+,\d+ +-?\d+,\d+( +-?\d+(,\d+)?)*\s*")


class Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """The number of cells, less the empty ones at the end."""
        count = len(self.cells)
        while count and not self.cells[count - 1]:
            count -= 1
        return count


def is_value(cell: str) -> bool:
    return _VALUE.fullmatch(cell) is not None


def split(text: Iterable[str], options: TableOptions) -> tuple[str, Iterator[Record]]:
    """The delimiter, and the records."""
    lines = itertools.dropwhile(lambda line: line[0] <= options.skip_lines, enumerate(text, 1))
    sample: list[tuple[int, str]] = []
    evidence: list[str] = []
    for number, line in lines:
        sample.append((number, line))
        if not line.lstrip().startswith("#") and re.search(r"\d", line):
            evidence.append(_QUOTED.sub("q", _TRAILING_COMMENT.sub("", line)))
        if len(evidence) == SAMPLE_LINES:
            break
    delimiter = DELIMITERS[options.delimiter] if options.delimiter else _delimiter(evidence)
    return delimiter, _records(itertools.chain(sample, lines), delimiter)


def _delimiter(lines: list[str]) -> str:
    rows = lines[(len(lines) - 1) // 2 :]  # The later half, which is past any title.
    if any(map(_SPACED_DECIMAL_COMMAS.fullmatch, rows)):
        return " "
    common = (
        d for d in DELIMITERS.values() if 2 * sum(d in row.strip() for row in rows) >= len(rows)
    )
    delimiter = next(common, "\t")  # With none there is one column, which a tab does not split.
    uneven_tabs = len({row.count("\t") for row in rows}) > 1
    even_words = len({len(row.split()) for row in rows}) == 1
    return " " if delimiter == "\t" and uneven_tabs and even_words else delimiter


def _records(lines: Iterator[tuple[int, str]], delimiter: str) -> Iterator[Record]:
    for number, line in lines:
        if "#" in line:
            if _is_comment(line.strip(), delimiter):
                continue
            line = _TRAILING_COMMENT.sub("", line)
        if delimiter == " ":
            line = line.replace("\t", " ").strip()
        # The reader takes more lines only to finish a quoted cell.
        following = itertools.chain([line], (more for _, more in lines))
        reader = csv.reader(following, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells = [cell.strip() for cell in next(reader)]
        except csv.Error as error:
            raise CommandError(
                f"line {number}: it cannot be split into cells ({error}); check its quotes"
            ) from None
        if any(cells):
            yield Record(number, cells)


def _is_comment(line: str, delimiter: str) -> bool:
    """A row whose first cell is like ``#N/A`` or ``#ff0000`` is not a comment, and is kept."""
    if not line.startswith("#"):
        return False
    first, *others = (cell.strip() for cell in line.split(delimiter))
    if not first[1:2].isalnum() or is_value(first[1:].removeprefix("N/")):
        return True
    return not (is_value(first) or (delimiter != " " and any(map(is_value, others))))
