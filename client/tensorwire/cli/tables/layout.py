"""Finds a table's header and columns. What could be read in two ways is refused."""

import itertools
import re
import warnings
from typing import NamedTuple

from tensorwire.cli.formats.options import ReadOptions
from tensorwire.cli.formats.source import Line, Source
from tensorwire.cli.problem import CommandError, listed, quoted
from tensorwire.cli.tables.records import LIST, Dialect, is_comment, is_value, without_comment
from tensorwire.cli.text import unguarded

# How many lines, besides comments, are looked at.
LINES = 100
_ID_NAMES = ("id", "index", "unnamed: 0")
_YEAR = re.compile(r"(19|20)\d\d")
# One number that a comma would split: 1,5 or 1.234,5 or 1,234.5.
_ONE_NUMBER = r"(?i)[-+]?((\d+|[1-9]\d{,2}(\.\d{3})+)(,\d+)?|\d{1,3}(,\d{3})*(\.\d+)?)(e[-+]?\d+)?"
_UNIT = r"[µunmckMGh]?([mgslLhKVAWNJ]|Pa|Hz)[23²³]?|[$€£%]|°[CF]?|deg|rad|ft|in|mi|px|min"
_UNITS = re.compile(rf"({_UNIT})(/({_UNIT}))?|[(\[](?!(?i:n/?a|null|none))[^\d,]+[)\]]")


class Record(NamedTuple):
    line: int
    # The number of its cells, those up to the last that is filled, and those that are values.
    size: int
    cells: list[str]
    values: list[str]


class Layout(NamedTuple):
    # The line after which the rows start, and the header or first row, which they must fit.
    top: int
    model: int
    # The cells in a row, and the names of those that may be filled. With no header, 1, 2, ...
    size: int
    names: list[str]
    vectors: list[int]
    is_list: bool
    labels: dict[str, str]
    comments: bool


def find(sample: list[Line], dialect: Dialect, source: Source) -> Layout:
    def record(line: Line) -> Record:
        cells = dialect.cells(without_comment(line[1]))
        filled = max((index + 1 for index, cell in enumerate(cells) if cell), default=0)
        return Record(line[0], len(cells), cells[:filled], list(filter(is_value, cells)))

    options = source.options
    shown = list(map(record, [line for line in sample if not is_comment(line[1])][:LINES]))
    if not any(each.values for each in shown):  # Every row may start with #.
        shown += [record(line) for line in sample[:LINES] if not shown or line[0] > shown[-1].line]
    if shown and options.header is None:
        shown = _with_hidden_header(shown, dict(sample), dialect)
    titles, header = _top(shown, dialect.delimiter, options) if shown else (0, None)
    start = titles + bool(header)
    if header and shown[start + 1 :] and _are_units(shown[start].cells, shown[start + 1].cells):
        warnings.warn(f"{source.label}: line {shown[start].line} was read as units", stacklevel=1)
        start += 1
    if not (rows := shown[start:]):
        raise CommandError("it holds no row of numbers")
    if titles:
        warnings.warn(f"{source.label}: line {shown[0].line} was read as a title", stacklevel=1)
    if header is None and options.header is None:
        _refuse_unsure_start(rows, bool(titles), dialect.delimiter == "," and not options.delimiter)
    if header and header.cells == header.values and not _are_numbered(header.cells):
        warnings.warn(f"{source.label}: --header left out a line of numbers", stacklevel=1)

    width = max(len(row.cells) for row in rows if row.size == rows[0].size)
    names = _names(header, options) if header else [str(n + 1) for n in range(width)]
    vectors, is_list = _vectors(names, rows, source)
    labels = options.label_columns(names, [names[index] for index in vectors])
    labels = labels if header or options.id in labels else {}
    has_text = labels or any(len(row.values) < len([*filter(None, row.cells)]) for row in rows)
    comments = not (header and has_text) if options.comments is None else options.comments
    top = shown[start - 1].line if start else 0
    size = max(rows[0].size, len(names))
    return Layout(top, (header or rows[0]).line, size, names, vectors, is_list, labels, comments)


def _with_hidden_header(
    shown: list[Record], lines: dict[int, str], dialect: Dialect
) -> list[Record]:
    """Two headers would pass for a title or a comment, and their ids for a coordinate."""
    first, *rows = shown
    # R gives the column of its row numbers no cell in the header.
    is_short = dialect.delimiter == " " and {row.size for row in rows} == {first.size + 1}
    if is_short and not first.values and all("".join(row.cells[:1]).isdigit() for row in rows):
        return [Record(first.line, rows[0].size, ["", *first.cells], []), *rows]
    # `numpy.savetxt` writes its header as a comment.
    names = dialect.cells(lines.get(first.line - 1, "").lstrip("# "))
    if first.values and len(names) == first.size and {*_ID_NAMES} & {*map(str.casefold, names)}:
        return [Record(first.line - 1, first.size, names, []), *shown]
    return shown


def _are_units(cells: list[str], below: list[str]) -> bool:
    """Units stand above numbers. A dash is none, but a row of dashes with no label is no row."""
    units = [(cell, at) for cell, at in zip(cells, below, strict=False) if cell not in ("", "-")]
    has_no_label = cells[:1] == [""] and any(not is_value(cell) for cell in below[:1] if cell)
    fit = all(_UNITS.fullmatch(cell) and is_value(at) and not is_value(cell) for cell, at in units)
    return fit and bool(units or has_no_label)


def _top(shown: list[Record], delimiter: str, options: ReadOptions) -> tuple[int, Record | None]:
    """The number of titles, and the header. No line below it is taken for a title."""
    if options.header is not None:
        return 0, shown[0] if options.header else None
    width = max(len(record.cells) for record in shown[len(shown) // 2 :])

    def is_no_row(record: Record) -> bool:
        is_usual = len(record.values) >= (len(shown[-1].values) or 1) and len(record.cells) == width
        return not (is_usual or len(record.values) > max(len(record.cells) / 2, 1))

    above = list(itertools.takewhile(is_no_row, shown))
    wanted = {name.casefold() for name in options.named if not name.isdigit()}
    for index, record in enumerate(shown[: len(above) + 1]):
        if wanted.intersection(map(str.casefold, record.cells)):
            return index, record
    # One cell above wider rows is a title. Between spaces, so is any other number of words.
    fitting = [r for r in above if len(r.cells) == width or (r.cells[1:] and delimiter != " ")]
    if fitting := [record for record in fitting if not record.values]:
        lines = {record.line for record in shown}  # A title is often set off by an empty line.
        header = max(fitting, key=lambda record: (len(record.cells), record.line + 1 in lines))
        return shown.index(header), header
    is_title = [not (r.values or (options.picked and r.size == width)) for r in above]
    return [*is_title, False].index(False), None


def _are_numbered(cells: list[str]) -> bool:
    """pandas names columns 0, 1, 2, ..., and people name them by years."""
    return cells == list(map(str, range(len(cells)))) or all(map(_YEAR.fullmatch, cells))


def _refuse_unsure_start(rows: list[Record], has_title: bool, guessed_comma: bool) -> None:
    line, _, cells, values = rows[0]
    alike = re.compile(r"-?\d+") if "0" in values else _YEAR
    is_row = cells[:1] != [""] and all(alike.fullmatch(v) for row in rows for v in row.values)
    if len(values) > 1 and _are_numbered(values) and not is_row:
        raise CommandError(
            f"line {line} ({values[0]}, {values[1]}, ...) may be a header or a row; "
            f"pass {f'--skip-lines {line - 1}, and ' * has_title}--header or --no-header"
        )
    is_split = all(re.fullmatch(_ONE_NUMBER, ",".join(row.cells)) for row in rows)
    if has_title and guessed_comma and is_split:
        raise CommandError(
            f"line {line}: {quoted(','.join(cells))} may be two columns or one number; "
            "pass --delimiter comma for two columns, or --delimiter semicolon for one"
        )


def _names(header: Record, options: ReadOptions) -> list[str]:
    """A name that an option or the collection has in another letter case is spelled as there."""
    names, known = list(map(unguarded, header.cells)), [*options.stored_types, *options.named]
    spellings = {name.casefold(): name for name in known if name and name not in names}
    return [name if name in known else spellings.get(name.casefold(), name) for name in names]


def _vectors(names: list[str], rows: list[Record], source: Source) -> tuple[list[int], bool]:
    """The columns of the vectors, and whether they are one column of lists."""
    options, folded = source.options, [name.casefold() for name in names]
    columns = itertools.zip_longest(*(row.cells for row in rows), fillvalue="")
    kinds = [{bool(LIST.match(cell)) for cell in cells if cell} for cells in columns]
    lists = [n for n, s in zip(names, kinds, strict=False) if s == {True} or n == options.vector]
    if lists and (options.vector in lists or options.picked in ([], lists)):

        def length(name: str) -> int:
            at = names.index(name)
            cell = next((row.cells[at] for row in rows if any(row.cells[at : at + 1])), "")
            return len(cell[1:-1].replace(",", " ").split())

        return _picked(options.vector_column(names, lists, length), names), True
    if options.picked:
        return [index for item in options.picked for index in _picked(item, names)], False
    if source.extension.startswith(".xyz") and len(names) > 3:
        return list(map(folded.index, "xyz")) if {*"xyz"} <= {*folded} else [0, 1, 2], False
    labels = options.label_columns(names, names).values()
    if not (vectors := [index for index, name in enumerate(names) if name not in labels]):
        raise CommandError("it has no column left for the vectors")
    for index in vectors if len(names) > 1 else ():
        if folded[index] in _ID_NAMES or not (index or names[0]):
            raise CommandError(
                f"column {index + 1} ({quoted(names[index])}) may be ids or a coordinate; name "
                f"the coordinates with --columns, or the ids with --id {names[index] or 'index'}"
            )
    return vectors, False


def _picked(item: str, names: list[str]) -> list[int]:
    named = [index for index, name in enumerate(names) if name == item]
    if span := re.fullmatch(r"([0-9]{1,9})(-([0-9]{0,9}))?", item):
        first = int(span[1])
        last = int(span[3] or len(names)) if span[2] else first
        if 1 <= first <= last <= len(names):
            if named and not span[2] and (other := named[0] + 1) != first:
                raise CommandError(
                    f"--columns {item} may be a name or a number; write {other}-{other} for the "
                    f"column of that name, or {item}-{item} for column {item}"
                )
            return list(range(first - 1, last))
    if len(named) > 1:
        raise CommandError(f"{len(named)} columns are named {quoted(item)}; pick one by its number")
    if not named:
        raise CommandError(f"it has no column {quoted(item)}, only {listed(names)}")
    return named
