"""Prepares a table's lines for Arrow's parser.

That parser knows no padding and no line numbers, and lets a quote that is never closed swallow
the rows after it.
"""

import re
from collections.abc import Iterator

from tensorwire.cli.formats.options import DELIMITERS, ReadOptions
from tensorwire.cli.formats.source import Line
from tensorwire.cli.problem import CommandError

# Python, NumPy and PostgreSQL each have their brackets. (5) is how accountants write -5.
LIST = re.compile(r"(?s)(\[|[({](?=.*[,\s]))\s*(np\.|[-+.]*\d|nan|-?inf).*[\])}]$")
# A number in any notation, or a stand-in for one.
_VALUE = re.compile(
    r"\W*\d[\d\W]*(e[-+]?\d+)?|[-+]?(nan|inf|infinity)|n/?a|null|none|#n/a|#[a-z/0]+[!?]",
    re.IGNORECASE,
)
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'
_TRAILING_COMMENT = re.compile(r'(?<=\d)\s++#[^"]*$')
_SPACED_DECIMAL_COMMAS = re.compile(r"(-?\d+(,\d+)? +)*-?\d+,\d+ +-?\d+,\d+( +-?\d+(,\d+)?)*")
_BARE_NUMBERS = re.compile(r"([-+]?\d+(,\d+)?(e[-+]?\d+)?(\s+|$))+", re.IGNORECASE)


def is_value(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell) or LIST.match(cell))


def is_comment(text: str) -> bool:
    """A spreadsheet's error such as #N/A starts none, nor does # as a column's name."""
    return re.match(r"\s*#(?!N/A|[A-Z/0]+[!?]|[,;|])", text) is not None


def without_comment(text: str) -> str:
    return _TRAILING_COMMENT.sub("", text) if "#" in text else text


def _delimiter(start: str, decimal: str | None) -> str:
    """The one that sets off values in the later half of ``start``, which is past any title."""
    lines = re.split(r"[\r\n]+", re.sub(r'(?<!\w)"[^"]*("|$)', "(0)", start))
    lines = [without_comment(line).strip(" ") for line in lines if line]
    uncommented = [line for line in lines if not is_comment(line)][:100]
    rows = [line for line in uncommented if re.search(r"\d", line)] or lines[:100]
    rows = rows[(len(rows) - 1) // 2 :]
    if any(map(_SPACED_DECIMAL_COMMAS.fullmatch, rows)):
        return " "
    common = [d for d in DELIMITERS.values() if 2 * sum(d in row for row in rows) >= len(rows)]
    if decimal == "comma" and all(map(_BARE_NUMBERS.fullmatch, rows)):
        common = [delimiter for delimiter in common if delimiter != ","]

    def evidence(delimiter: str) -> tuple[bool, bool]:
        cells = (cell.strip() for row in rows if delimiter in row for cell in row.split(delimiter))
        is_even = len({line.count(delimiter) for line in uncommented}) == 1
        return any(map(is_value, cells)), is_even and delimiter != " "

    delimiter = max(common, key=evidence, default="\t")  # With none, the table has one column.
    is_aligned = len({row.count("\t") for row in rows}) > len({len(r.split()) for r in rows}) == 1
    return " " if delimiter == "\t" and is_aligned else delimiter


class Dialect:
    def __init__(self, options: ReadOptions, start: str) -> None:
        named = DELIMITERS.get(options.delimiter or "")
        self.delimiter = named or _delimiter(start, options.decimal)
        mark = re.escape(self.delimiter)
        cell = rf' *+{_QUOTED} *(?={mark}|[\r\n]*$)|(?! *")[^{mark}\r\n]*+'
        self._record = re.compile(rf"(?:{cell})(?:{mark}(?:{cell}))*+[\r\n]*")
        words = rf"{_QUOTED}|[^ \t]+"
        self._cell = re.compile(words if self.delimiter == " " else rf"(?:^|{mark})({cell})")

    def records(self, lines: Iterator[Line]) -> Iterator[Line]:
        """The rows that are not empty, each of which may take several lines."""
        for number, text in lines:
            if '"' in text and not self._record.fullmatch(text):
                if is_comment(text) and text.count('"') % 2 == 0:
                    text = "#"  # It can only be a comment.
                elif text.count('"') % 2 and not (self.delimiter == " " and text[:2] == '" '):
                    for _, more in lines:
                        text += more
                        if more.count('"') % 2:
                            break
                if not self._record.fullmatch(text):
                    raise CommandError(f"line {number} has a quote that does not end its cell")
            if text.strip(f"{self.delimiter} \t\r\n"):
                yield number, text.rstrip("\r\n")

    def unpadded(self, text: str) -> str:
        """Without the spaces around its cells. Those within quotes are text."""
        return self.delimiter.join(self._split(text)) if " " in text or "\t" in text else text

    def cells(self, text: str) -> list[str]:
        return [c[1:-1].replace('""', '"') if c[:1] == '"' else c for c in self._split(text)]

    def _split(self, text: str) -> list[str]:
        is_plain = '"' not in text and self.delimiter != " "
        cells = text.split(self.delimiter) if is_plain else self._cell.findall(text)
        return [cell.strip(" \t") for cell in cells]
