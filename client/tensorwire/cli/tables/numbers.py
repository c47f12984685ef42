"""Turns cells into float64, and holds a file to one decimal mark."""

import math
import re

from tensorwire.cli.formats.options import DECIMAL_MARKS
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.cli.tables.layout import Layout
from tensorwire.cli.tables.records import Record, is_value

_MARK_NAMES = {mark: name for name, mark in DECIMAL_MARKS.items()}
_LIKE_THOUSANDS = re.compile(r"\W?[1-9]\d{0,2}[.,]\d{3}")
# Python's float takes "1_0" for 10, so an underscore becomes something that it refuses.
_FOR_FLOAT = str.maketrans({",": ".", "−": "-", "_": "?"})
_LONG_INTEGER = re.compile(r"[-+]?\d{16,20}")


class Numbers:
    """Reads the rows of one file in order. Call `finish` after the last."""

    def __init__(self, layout: Layout, delimiter: str, decimal: str | None) -> None:
        self._layout = layout
        self._mark = DECIMAL_MARKS[decimal] if decimal else None
        self._usual_mark = "," if delimiter == ";" else "."
        # The first cell with a mark, while it and all after it could be thousands, as in 1,234.
        self._doubt: str | None = None

    def of(self, row: Record) -> list[float]:
        layout = self._layout
        if len(row.cells) < layout.width or row.filled > layout.width:
            count = row.filled if row.filled > layout.width else len(row.cells)
            raise CommandError(
                f"line {row.line}, column {min(count, layout.width) + 1}: the row has {count} "
                f"cell{'s' * (count != 1)}, but line {layout.model.line} has {layout.width}"
            )
        cells = [row.cells[index] for index in layout.columns]
        joined = "\0".join(cells)  # One pass over a row is several times faster than one per cell.
        try:
            values = [
                float(cell) for cell in joined.translate(_FOR_FLOAT).split("\0", len(cells) - 1)
            ]
        except ValueError:
            raise self._not_a_number(row) from None
        if self._doubt or any(mark in joined for mark in _MARK_NAMES if mark != self._mark):
            self._check_marks(row)
        if not math.hypot(*values) < 2**53:
            self._check_integers(row)
        return values

    def finish(self) -> None:
        if self._doubt:
            raise CommandError(
                f"{self._doubt} may have a decimal mark or a thousands separator; pass --decimal "
                f"{_MARK_NAMES[self._mark or '.']} for the first, or save it without separators"
            )

    def _check_marks(self, row: Record) -> None:
        for index in self._layout.columns:
            cell = row.cells[index]
            mark = next((mark for mark in _MARK_NAMES if mark in cell), None)
            if mark is None:
                continue
            if self._mark is None:
                self._mark = mark
                if mark != self._usual_mark:
                    self._doubt = f"{self._place(row, index)}: {quoted(cell)}"
            if mark != self._mark:
                raise CommandError(
                    f"{self._place(row, index)}: {quoted(cell)} has a {_MARK_NAMES[mark]}, but the "
                    f"decimal mark is a {_MARK_NAMES[self._mark]}; use one mark, and no thousands "
                    "separators"
                )
            if not _LIKE_THOUSANDS.fullmatch(cell):
                self._doubt = None

    def _check_integers(self, row: Record) -> None:
        """A rounded ID would pass for an exact one when it is stored as an integer."""
        for index in self._layout.columns:
            cell = row.cells[index]
            if _LONG_INTEGER.fullmatch(cell) and int(cell) != float(cell):
                raise CommandError(
                    f"{self._place(row, index)}: float64 would round {cell}; use a .npy file, "
                    "or pick other columns with --columns"
                )

    def _not_a_number(self, row: Record) -> CommandError:
        index = next(i for i in self._layout.columns if not _is_number(row.cells[i]))
        cell, place = row.cells[index], self._place(row, index)
        if not cell:
            return CommandError(f"{place} is empty; fill it, or pick other columns with --columns")
        if is_value(cell) and re.search(r"\d\W\d{3}", cell):
            fix = "save it without thousands separators, or pick other columns with --columns"
        elif row.line == self._layout.model.line:
            fix = "pick columns with --columns, or pass --header or --skip-lines if this is no row"
        else:
            fix = "correct it, or pick other columns with --columns"
        return CommandError(f"{place}: {quoted(cell)} is not a number; {fix}")

    def _place(self, row: Record, index: int) -> str:
        return f"line {row.line}, {self._layout.column(index)}"


def _is_number(cell: str) -> bool:
    try:
        float(cell.translate(_FOR_FLOAT))
    except ValueError:
        return False
    return True
