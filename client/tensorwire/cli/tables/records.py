"""Splits a table's lines into cells, leaving out empty rows and comments."""

import csv
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tensorwire.cli.formats.options import DELIMITERS, ReadOptions
from tensorwire.cli.problem import CommandError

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
_SPECIAL_WORD = re.compile(r'(#\S*|"[^\s"]*)( [-+]?\d[-+.\de]*){2,}\s*', re.IGNORECASE)
_BARE_NUMBERS = re.compile(r"\s*([-+]?\d+(,\d+)?(e[-+]?\d+)?(\s+|$))+", re.IGNORECASE)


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


def split(text: Iterable[str], options: ReadOptions, source: str) -> tuple[str, Iterator[Record]]:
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
    named = DELIMITERS.get(options.delimiter or "")
    delimiter = named or _delimiter(evidence, options.decimal)
    rest: Iterator[tuple[int, str]] = itertools.chain(sample, lines)
    if delimiter == " " and options.columns is not None:
        rest = _noting_words(rest, source)
    # An id or a field may end in what looks like a comment.
    keep_ends = options.id is not None or options.fields != ()
    return delimiter, _records(rest, delimiter, source, keep_ends)


def _noting_words(lines: Iterator[tuple[int, str]], source: str) -> Iterator[tuple[int, str]]:
    """With their words left out by ``--columns``, word vectors would pass for a table."""
    for number, line in lines:
        yield number, line
        if line.startswith(("#", '"')) and _SPECIAL_WORD.fullmatch(line):
            warnings.warn(
                f"{source}: line {number} starts a {'comment' if line[0] == '#' else 'quotation'}; "
                "for word vectors, pass --format words",
                stacklevel=1,
            )
            break
    yield from lines


def _delimiter(lines: list[str], decimal: str | None) -> str:
    rows = lines[(len(lines) - 1) // 2 :]  # The later half, which is past any title.
    if any(map(_SPACED_DECIMAL_COMMAS.fullmatch, rows)):
        return " "
    candidates = list(DELIMITERS.values())
    if decimal == "comma" and all(map(_BARE_NUMBERS.fullmatch, rows)):
        candidates.remove(",")
    common = [d for d in candidates if 2 * sum(d in row.strip() for row in rows) >= len(rows)]
    parting = [d for d in common if any(_parts(d, row) for row in rows)]
    # With none there is one column, which a tab does not split.
    delimiter = (parting or common or ["\t"])[0]
    uneven_tabs = len({row.count("\t") for row in rows}) > 1
    even_words = len({len(row.split()) for row in rows}) == 1
    return " " if delimiter == "\t" and uneven_tabs and even_words else delimiter


def _parts(delimiter: str, row: str) -> bool:
    """Whether it sets off a value or a quoted cell, as one inside a text like ``a;b`` does not."""
    cells = [cell.strip() for cell in row.strip().split(delimiter)]
    return len(cells) > 1 and any(cell == "q" or is_value(cell) for cell in cells)


def _records(
    lines: Iterator[tuple[int, str]], delimiter: str, source: str, keep_ends: bool
) -> Iterator[Record]:
    noted = set()
    for number, line in lines:
        if "#" in line:
            comment = _is_comment(line.strip(), delimiter)
            if comment not in noted and _is_marked_row(line.strip(), delimiter):
                noted.add(comment)
                warnings.warn(
                    f"{source}: line {number} starts with # and holds numbers; "
                    f"lines like it are read as {'comments' if comment else 'rows'}",
                    stacklevel=1,
                )
            if comment:
                continue
            line = line if keep_ends else _without_comment(line, delimiter)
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


def _without_comment(line: str, delimiter: str) -> str:
    """In ``Flat # 3,1,2`` the mark is part of a label, since the row's numbers follow it."""
    kept = _TRAILING_COMMENT.sub("", line)
    last, later = kept.split(delimiter)[-1].strip(), line[len(kept) :].split(delimiter)[1:]
    in_label = delimiter != " " and last and not is_value(last.strip('"'))
    return line if in_label and any(is_value(cell.strip()) for cell in later) else kept


def _is_marked_row(line: str, delimiter: str) -> bool:
    """Like ``#1,5,6``, which may be a row that is commented out, or one with a label."""
    first, *others = (cell.strip() for cell in line.split(delimiter))
    return first.startswith("#") and first[1:2].isalnum() and any(map(is_value, others))


def _is_comment(line: str, delimiter: str) -> bool:
    """A row whose first cell is like ``#N/A`` or ``#ff0000`` is not a comment, and is kept."""
    if not line.startswith("#"):
        return False
    first, *others = (cell.strip() for cell in line.split(delimiter))
    if first == "#" and not delimiter.isspace() and any(others):  # It heads the rows' numbers.
        return any(map(is_value, others))
    if not first[1:2].isalnum() or is_value(first[1:].removeprefix("N/")):
        return True
    return not (is_value(first) or (delimiter != " " and any(map(is_value, others))))
