"""Word vectors as word2vec, fastText and GloVe write them: on each line a word and its numbers.

Nothing is quoted and nothing is a comment, since ``"`` and ``#`` are words.
"""

import itertools
import re
from collections.abc import Iterator

from tensorwire.cli.formats.batches import Row, gather, of_rows
from tensorwire.cli.formats.numbers import number, of_cells
from tensorwire.cli.formats.source import Contents, Line, Source
from tensorwire.cli.problem import CommandError

_COUNTS = re.compile(r" ?([0-9]{1,18})\s+([0-9]{1,9})\s*")


def read(source: Source) -> Contents:
    lines = source.lines()
    if (first := next(lines, None)) is None:
        raise CommandError("it holds no rows")
    if counts := _COUNTS.fullmatch(first[1]):
        width = int(counts[2])
    else:
        cells = re.sub(rb"^\s\s", b"_ ", first[1].encode()).split()[1:]  # Its word may be a space.
        width = len(list(itertools.takewhile(_is_number, reversed(cells))))
        lines = itertools.chain([first], lines)
    if not width:
        raise CommandError(f"line {first[0]} is not a word and then numbers")
    source = source.with_options(id="word")
    contents = gather(source, of_rows(_rows(lines, width, counted=bool(counts))), of_cells)
    if counts and len(contents.vectors) != int(counts[1]):
        raise CommandError(
            f"line {first[0]} states {int(counts[1]):,} words, but it holds "
            f"{len(contents.vectors):,}; pass --skip-lines {first[0]} to read those"
        )
    return contents


def _rows(lines: Iterator[Line], width: int, *, counted: bool) -> Iterator[Row]:
    for line, text in lines:
        # From the right, since a word may hold spaces. As bytes, since it may be a Unicode space.
        cells = (whole := text.encode()).rsplit(None, width)
        if len(cells) == width and (spaces := len(whole) - len(whole.lstrip())) > 1:
            cells.insert(0, whole[: spaces - 1])  # The word is a space.
        if len(cells) <= width:
            raise CommandError(f"line {line} is too short for a word and {width} numbers")
        # Only a stated width tells the word "route 66" from a number too many.
        for last in cells[0].split()[1:][-1:]:
            if _is_number(last) and not (counted and last.isdigit()):
                raise CommandError(f"line {line} has more than {width} numbers after its word")
        yield Row(line, cells[1:], {"word": cells[0].decode()})


def _is_number(cell: bytes) -> bool:
    return not isinstance(number(cell.decode()), str)
