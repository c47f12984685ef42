"""Word vectors as word2vec, fastText and GloVe write them: on each line a word and its numbers.

Nothing is quoted and nothing is a comment, since ``"`` and ``#`` are words.
"""

import itertools
import re
from collections.abc import Iterator

from tensorwire.cli.formats.source import Contents, Source
from tensorwire.cli.formats.spool import Row, gather
from tensorwire.cli.problem import CommandError, quoted

_COUNTS = re.compile(r"\s*([0-9]{1,18})\s+([0-9]{1,9})\s*")


def read(source: Source) -> Contents:
    lines = source.lines()
    if (first := next(lines, None)) is None:
        raise CommandError("it holds no rows")
    if counts := _COUNTS.fullmatch(first[1]):
        width = int(counts[2])
    else:
        width = len(list(itertools.takewhile(_is_number, reversed(first[1].encode().split()[1:]))))
        lines = itertools.chain([first], lines)
    if not width:
        raise CommandError(f"line {first[0]} is not a word and then numbers")
    vectors, words, _ = gather(_rows(lines, width, counted=bool(counts)))
    if counts and len(vectors) != int(counts[1]):
        raise CommandError(
            f"line {first[0]} states {int(counts[1]):,} words, but it holds {len(vectors):,}; "
            f"pass --skip-lines {first[0]} to read those"
        )
    return Contents(vectors, words)


def _rows(lines: Iterator[tuple[int, str]], width: int, *, counted: bool) -> Iterator[Row]:
    for number, line in lines:
        # From the right, since a word may hold spaces. As bytes, since it may be a Unicode space.
        word, *cells = line.encode().strip().rsplit(None, width)
        if len(cells) < width:
            raise CommandError(f"line {number} is too short for a word and {width} numbers")
        # Only a stated width tells the word "route 66" from a number too many.
        *before, last = word.split()
        if before and _is_number(last) and not (counted and last.isdigit()):
            raise CommandError(f"line {number} has more than {width} numbers after its word")
        try:
            yield Row(number, list(map(float, cells)), word.decode())
        except ValueError:
            cell = next(itertools.filterfalse(_is_number, cells)).decode()
            raise CommandError(f"line {number}: {quoted(cell)} is not a number") from None


def _is_number(cell: bytes) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True
