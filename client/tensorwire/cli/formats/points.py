"""Meshes and point clouds: x, y and z of each vertex, in the file's order."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from tensorwire.cli.formats.source import Contents, Source
from tensorwire.cli.formats.spool import Row, gather
from tensorwire.cli.problem import CommandError, quoted

_OFF_COUNTS = re.compile(r"\w*OFF\s*(\d+)\s+(\d+)")


def ply(source: Source) -> Contents:
    from trimesh.exchange.ply import load_ply

    with source.plain_file() as path, path.open("rb") as file:
        try:
            mesh = load_ply(file, fix_texture=False, skip_materials=True)
        except (ValueError, OSError) as error:  # The second is of a seek far past the end.
            if not re.search("unexpected length|Invalid argument", str(error)):
                raise
            raise CommandError(
                "its size does not fit its header: it is cut short, or its faces have different "
                "numbers of corners, which is read only from a text PLY"
            ) from None
    if "vertices" not in mesh:
        raise CommandError("it holds no vertices")
    # In a text file, trimesh takes whatever lines there are, even faces for vertices.
    for name, element in mesh["metadata"]["_ply_raw"].items():
        data = element.get("data", ())
        held = len(np.atleast_1d(next(iter(data.values())) if isinstance(data, dict) else data))
        if held < element["length"]:
            raise CommandError(
                f"its header states {element['length']:,} of {quoted(name)}, but it holds {held:,}"
            )
    return Contents(mesh["vertices"])


def off(source: Source) -> Contents:
    from trimesh.exchange.off import load_off

    lines = [kept for _, line in source.lines() if (kept := line.partition("#")[0].strip())]
    text = "\n".join(lines)
    # As in a PLY, trimesh would take faces for the vertices that are missing.
    if counts := _OFF_COUNTS.match(text):
        stated, held = int(counts[1]) + int(counts[2]), text.count("\n", counts.end())
        if held < stated:
            raise CommandError(f"its header states {stated:,} lines, but it holds {held:,}")
    return Contents(load_off(io.StringIO(text))["vertices"])


def obj(source: Source) -> Contents:
    """Not by trimesh, which drops, repeats and reorders vertices to suit the faces."""
    lines = ((number, line.split()) for number, line in source.lines())
    return _points((number, cells[1:]) for number, cells in lines if cells[0] == "v")


def pts(source: Source) -> Contents:
    return _points(_scans(source.lines()))


def _scans(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, list[str]]]:
    """A line of one integer is the number of points in the scan below it."""
    rows = ((number, line.split()) for number, line in lines)
    for number, cells in rows:
        if not (len(cells) == 1 and cells[0].isdecimal()):
            yield number, cells
            continue
        held = 0
        for row in itertools.islice(rows, int(cells[0])):
            held += 1
            yield row
        if held < int(cells[0]):
            raise CommandError(f"line {number} states {cells[0]} points, but {held:,} follow")


def _points(lines: Iterable[tuple[int, list[str]]]) -> Contents:
    return Contents(gather(itertools.starmap(_point, lines))[0])


def _point(number: int, cells: list[str]) -> Row:
    try:
        x, y, z = map(float, cells[:3])
    except ValueError:
        raise CommandError(f"line {number}: {quoted(' '.join(cells))} is not x, y and z") from None
    return Row(number, (x, y, z))
