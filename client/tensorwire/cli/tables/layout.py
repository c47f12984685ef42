"""Finds where a table's rows start, how wide they are, and which columns to read."""

import itertools
import re
import warnings
from collections import Counter
from dataclasses import dataclass

from tensorwire.cli.formats.options import ReadOptions
from tensorwire.cli.problem import CommandError, listed, quoted
from tensorwire.cli.tables.records import Record, is_value

_YEAR = re.compile(r"(19|20)\d\d")
_TOTALS = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_MISSING = re.compile(r"[-\u2013.?]*")
# One number that a comma would split: 1,5 or 1.234,5 or 1,234.5.
_ONE_NUMBER = re.compile(
    r"[-+]?((\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?|\d{1,3}(,\d{3})*(\.\d+)?)(e[-+]?\d+)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Layout:
    # The position of the first row among the records.
    start: int
    # The header or first row, whose width every row must have.
    model: Record
    width: int
    # One for each column, or none.
    names: list[str]
    columns: list[int]
    id: int | None
    fields: dict[str, int]

    def column(self, index: int) -> str:
        name = self.names[index] if self.names else ""
        return f"column {index + 1}" + (f" ({quoted(name)})" if name else "")


def find(sample: list[Record], delimiter: str, options: ReadOptions, source: str) -> Layout:
    start = _first_row(sample, options.header)
    above, rows = sample[:start], sample[start:]
    if not rows:
        raise CommandError("it holds no row of numbers")
    _refuse_gaps_above(above, rows[0])
    model = rows[0]
    width = max(row.filled for row in rows if len(row.cells) == len(model.cells))
    # One cell above wider rows is a title. Between spaces, words and columns need not match.
    if above and above[-1].filled > 1 and delimiter != " ":
        model, width = above[-1], above[-1].filled
    headers = [record.cells[:width] for record in reversed(above) if record.filled == width]

    if options.header is None:
        _refuse_numbered_header(above, rows)
    elif options.header:
        _check_header(above[0], width, source)
    if above and not headers and delimiter == "," and options.delimiter is None:
        _refuse_split_decimals(rows)
    if len(above) > bool(headers):
        warnings.warn(
            f"{source}: the rows start at line {rows[0].line}; "
            f"what is above was read as a title{' and a header' * bool(headers)}",
            stacklevel=1,
        )
    names = _names(headers, options)
    id_name = next((names[index] for index in _named(options.id, names)), None)
    labels = [id_name, *(options.fields or ())]
    if options.columns is not None:
        items = options.columns.split(",")
        columns = [index for item in items for index in _columns(item.strip(), names, width)]
    elif names and not names[0] and rows[0].cells[0] and width > 1:
        raise CommandError(
            f"line {above[-1].line}, column 1 has no name, like a saved row index; "
            f"pass --columns 2-{width} to leave it out, or --columns 1-{width} to keep it"
        )
    else:
        columns = [index for index in range(width) if not names or names[index] not in labels]
    used = [id_name, *(names[index] for index in columns if names)]
    fields = {name: _only(name, names) for name in options.field_names(names, used)}
    id_column = None if id_name is None else _only(id_name, names)
    return Layout(start, model, width, names, columns, id_column, fields)


def _first_row(sample: list[Record], header: bool | None) -> int:
    if header is not None:
        return int(header)
    patterns = [tuple(map(is_value, record.cells[: record.filled])) for record in sample]
    counts = Counter(filter(any, patterns[len(patterns) // 2 :]))
    usual = max(counts, key=counts.__getitem__, default=None)
    for start, pattern in enumerate(patterns):
        mostly_values = sum(pattern) > max(len(pattern) / 2, 1)
        if pattern == usual or mostly_values or (usual is None and any(pattern)):
            # A title may hold a number only if a header follows. Otherwise it is a faulty row.
            while start and any(patterns[start - 1]):
                start -= 1
            return start
    return len(sample)


def _refuse_gaps_above(above: list[Record], first: Record) -> None:
    """Below a header, a label whose numbers are all missing is a row, not more of the header."""
    numeric = [index for index, cell in enumerate(first.cells) if is_value(cell)]
    below = itertools.dropwhile(lambda record: record.filled < first.filled, above)
    for record in itertools.islice(below, 1, None):
        gaps = [index for index, cell in enumerate(record.cells) if _MISSING.fullmatch(cell)]
        if numeric and set(numeric) <= set(gaps) and len(gaps) < len(record.cells):
            raise CommandError(
                f"line {record.line}, column {numeric[0] + 1} has no number; fill it, "
                f"or pass --skip-lines {record.line} if this is no row"
            )


def _check_header(header: Record, width: int, source: str) -> None:
    """``--header`` takes the first line of every table, which may be a title or a row."""
    if header.filled == 1 < width:
        raise CommandError(
            f"line {header.line} has 1 cell above {width} columns, so it is no header; "
            f"pass --skip-lines {header.line} if it is a title"
        )
    cells = header.cells[: header.filled]
    if all(map(is_value, cells)) and not (_counted(cells) or all(map(_YEAR.fullmatch, cells))):
        warnings.warn(
            f"{source}: line {header.line} holds numbers, and --header left it out of the rows",
            stacklevel=1,
        )


def _counted(cells: list[str]) -> bool:
    return cells == [str(number) for number in range(len(cells))]


def _refuse_numbered_header(above: list[Record], rows: list[Record]) -> None:
    """pandas names columns 0, 1, 2, ..., and people name them by years."""
    first = rows[0]
    cells = [cell for cell in first.cells if is_value(cell)]
    if (above and above[-1].filled >= first.filled) or len(cells) < 2:
        return
    later = [cell for row in rows[1:] for cell in row.cells if is_value(cell)]
    fractions = not all(cell.lstrip("-").isdigit() for cell in later)
    if (_counted(cells) and (fractions or not first.cells[0])) or (
        all(map(_YEAR.fullmatch, cells)) and not all(map(_YEAR.fullmatch, later))
    ):
        skip = f"--skip-lines {first.line - 1}, and " if above else ""
        raise CommandError(
            f"line {first.line} ({cells[0]}, {cells[1]}, ...) may be a header or a row; "
            f"pass {skip}--header or --no-header"
        )


def refuse_totals(last: Record) -> None:
    """With its label left out by ``--columns``, a row of totals would pass for data."""
    if label := next(filter(_TOTALS.fullmatch, last.cells), None):
        raise CommandError(
            f"line {last.line}: {quoted(label)} looks like a row of totals; remove it, "
            "or change the label if it is data"
        )


def _refuse_split_decimals(rows: list[Record]) -> None:
    if all(_ONE_NUMBER.fullmatch(",".join(row.cells)) for row in rows):
        row = next(row for row in rows if len(row.cells) > 1)
        raise CommandError(
            f"line {row.line}: {quoted(','.join(row.cells))} may be two columns or one "
            "number; pass --delimiter comma for two columns, or --delimiter semicolon for one"
        )


def _names(headers: list[list[str]], options: ReadOptions) -> list[str]:
    """The header that names the columns, which may have a row of units below it."""
    items = [*(options.columns or "").split(","), options.id or ""]
    folded = {item.strip().casefold() for item in items if item}
    return max(
        headers, key=lambda header: sum(name.casefold() in folded for name in header), default=[]
    )


def _only(name: str, names: list[str]) -> int:
    if names.count(name) > 1:
        raise CommandError(f"several columns are named {quoted(name)}")
    return names.index(name)


def _named(item: str | None, names: list[str]) -> list[int]:
    if item is None:
        return []
    named = [index for index, name in enumerate(names) if name == item]
    return named or [i for i, name in enumerate(names) if name.casefold() == item.casefold()]


def _columns(item: str, names: list[str], width: int) -> list[int]:
    named = _named(item, names)
    if span := re.fullmatch(r"([0-9]{1,9})(-([0-9]{0,9}))?", item):
        first = int(span[1])
        last = int(span[3] or width) if span[2] else first
        if 1 <= first <= last <= width:
            if named and not span[2] and named != [first - 1]:
                other = named[0] + 1
                raise CommandError(
                    f"--columns {item} may be a name or a number; write {other}-{other} for the "
                    f"column of that name, or {item}-{item} for column {item}"
                )
            return list(range(first - 1, last))
        if not named:
            raise CommandError(f"--columns {item} is not within its columns, 1 to {width}")
    if len(named) > 1:
        raise CommandError(f"{len(named)} columns are named {quoted(item)}; pick one by its number")
    if not named:
        known = f"its header has {listed(names)}" if names else "it has no header"
        raise CommandError(f"no column is named {quoted(item)}; {known}")
    return named
