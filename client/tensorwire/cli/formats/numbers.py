"""Turns text into numbers, with one decimal mark for a file and no integer rounded."""

import array
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.cli.problem import quoted
from tensorwire.results import Array

# From here on, float64 does not hold every integer.
EXACT_LIMIT = 2**53


class BadValueError(Exception):
    """The value at ``index`` is at fault. The caller knows its place in the file."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


def matches(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$", ignore_case=True)


def first(flags: Any) -> int | None:
    index = pc.index(flags, True).as_py()
    return None if index < 0 else int(index)


@dataclass
class Notation:
    """How one file writes numbers. Unless ``decimal`` is given, its first fraction decides."""

    decimal: str | None
    delimiter: str = ","

    def with_points(self, cells: Any) -> Any:
        if self.decimal is None:
            self._decide(cells)
        other = r"\." if self.decimal == "comma" else ","
        if (index := first(pc.match_substring_regex(cells, rf"\d{other}|{other}\d"))) is not None:
            problem = f"does not fit --decimal {self.decimal}; use one mark, and none for thousands"
            raise BadValueError(index, f"{quoted(cells[index].as_py())} {problem}")
        return pc.replace_substring(cells, ",", ".") if self.decimal == "comma" else cells

    def _decide(self, cells: Any) -> None:
        marked = pc.match_substring_regex(cells, r"\d[.,]|[.,]\d")
        if (index := first(marked)) is None:
            return
        cell = cells[index].as_py()
        self.decimal = "comma" if cell.rfind(",") > cell.rfind(".") else "point"
        like_thousands = matches(cells.filter(marked), r"\D?[1-9]\d{0,2}[.,]\d{3}")
        if (self.decimal == "comma") != (self.delimiter == ";") and pc.all(like_thousands).as_py():
            problem = f"may have a thousands separator; pass --decimal {self.decimal} if not"
            raise BadValueError(index, f"{quoted(cell)} {problem}")


def of_cells(cells: Any, fix: str = "") -> Array:
    """A list or an Arrow array of text with decimal points, as `exact` gives its numbers."""
    cells = pa.array(cells, pa.string()) if isinstance(cells, list) else cells
    with suppress(pa.ArrowInvalid):
        floats = np.asarray(cells.cast(pa.float64()))
        if not (cells.null_count or (abs(floats) >= EXACT_LIMIT).any()):
            return floats
    return exact([number(cell) for cell in cells.to_pylist()], fix)


def number(text: str | None) -> Any:
    """What ``text`` stands for, or itself if that is no number. Python takes 1_0 for 10."""
    plain = str(text).replace("−", "-").replace("_", "?")
    with suppress(ValueError):
        return int(plain) if re.fullmatch(r"\s*[-+]?\d{16,20}\s*", plain) else float(plain)
    return text


def exact(values: list[Any], fix: str = "") -> Array:
    """float64, or 64-bit integers if float64 would round one of ``values``."""
    try:
        floats = np.frombuffer(array.array("d", values))
    except TypeError:
        index = next(i for i, value in enumerate(values) if not isinstance(value, int | float))
        problem = f"{quoted(values[index])} is not a number{fix}"
        raise BadValueError(index, problem if values[index] else "a number is missing") from None
    large = np.flatnonzero(abs(floats) >= EXACT_LIMIT).tolist()
    rounded = (i for i in large if values[i] != floats.item(i))
    if (index := next(rounded, -1)) < 0:
        return floats
    for code in "qQ" if np.isfinite(floats).all() and (floats == floats.round()).all() else "":
        with suppress(OverflowError):
            return np.asarray(array.array(code, map(int, values)))
    raise BadValueError(index, f"float64 would round {values[index]}, and no other type fits")
