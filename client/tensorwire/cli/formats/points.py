"""Meshes and point clouds: x, y and z of each vertex, in the file's order.

Mesh libraries round text to float32, refuse binary faces of mixed sizes, and drop, repeat or
reorder vertices to suit the faces. We need no faces.
"""

import io
import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from tensorwire.cli.formats.batches import Row, gather, of_rows
from tensorwire.cli.formats.numbers import of_cells
from tensorwire.cli.formats.source import Contents, Source
from tensorwire.cli.problem import CommandError, quoted

# Each line's number and its words.
Lines = Iterator[tuple[int, list[str]]]

_PLY_HEADER = r"(?s)ply\s+\w+ (\w+).*?\nelement (\w+) +(\d+)(.*?)(\nelement.*?)?\nend_header\r?\n"
# NumPy has PLY's other names of types, with the same sizes.
_PLY_TYPES = {"char": "i1", "uchar": "u1", "int": "i4", "uint": "u4", "float": "f4"}


def ply(source: Source) -> Contents:
    with source.plain_file() as path, path.open("rb") as file:
        header = re.match(_PLY_HEADER, file.read(1 << 16).decode("latin-1"))
        if not header or header[2] != "vertex":
            raise ValueError("it has no header that starts with vertices")
        count, properties = int(header[3]), re.findall(r"\nproperty (\w+) +(\S+)", header[4])
        later = sum(map(int, re.findall(r"\nelement \S+ +(\d+)", header[5] or "")))
        dtype = np.dtype([(name, _PLY_TYPES.get(kind, kind)) for kind, name in properties])
        if header[1] == "ascii":
            body = source.with_options(skip_lines=header[0].count("\n"), encoding="latin-1")
            vertices = _vertices(_words(body), count, later)
            return _points(source, vertices, [list(dtype.names or ()).index(a) for a in "xyz"])
        # A face takes a byte at least.
        if header.end() + count * dtype.itemsize + later > path.stat().st_size:
            raise CommandError("its size does not fit its header, so it is cut short")
        dtype = dtype.newbyteorder(">" if "big" in header[1] else "<")
        mapped = np.memmap(path, dtype, "r", header.end(), (count,))
    return Contents(np.column_stack([mapped[axis] for axis in "xyz"]))


def pcd(source: Source) -> Contents:
    from pypcd4.pypcd4 import PointCloud

    with source.plain_file() as path:
        data = path.read_bytes()
    if b"\nDATA ascii" in data[:4096]:  # Or its digits would be rounded to float32.
        data = re.sub(rb"\nSIZE.*", lambda line: re.sub(rb"\d", b"8", line[0]), data, count=1)
    cloud = PointCloud.from_fileobj(io.BufferedReader(io.BytesIO(data)))
    if (stated := cloud.metadata.points) != cloud.pc_data.size:
        raise CommandError(f"it states {stated:,} points, but holds {cloud.pc_data.size:,}")
    return Contents(np.column_stack([cloud.pc_data[axis] for axis in "xyz"]))


def off(source: Source) -> Contents:
    lines = _words(source)
    header = " ".join(next(lines, (0, []))[1])
    header += " ".join(next(lines, (0, []))[1]) if header.endswith("OFF") else ""
    if not (counts := re.match(r"[A-Z]*OFF ?(\d+) (\d+)", header)):
        raise ValueError("it does not start with OFF and the numbers of vertices and faces")
    return _points(source, _vertices(lines, int(counts[1]), int(counts[2])))


def obj(source: Source) -> Contents:
    return _points(source, ((line, words[1:]) for line, words in _words(source) if words[0] == "v"))


def pts(source: Source) -> Contents:
    """A line of one integer is the number of points in the scan below it."""
    lines = _words(source)
    scans = ([(n, w)] if w[1:] else _vertices(lines, int(w[0])) for n, w in lines)
    return _points(source, itertools.chain.from_iterable(scans))


def _words(source: Source) -> Lines:
    return ((n, words) for n, text in source.lines() if (words := text.partition("#")[0].split()))


def _vertices(lines: Lines, count: int, faces: int = 0) -> Lines:
    """The faces are counted too, or they would pass for vertices that are missing."""
    for held in range(count + faces):
        if (line := next(lines, None)) is None:
            raise CommandError(f"it states {count + faces:,} lines, but holds {held:,}")
        if held < count:
            yield line


def _points(source: Source, lines: Lines, columns: Sequence[int] = (0, 1, 2)) -> Contents:
    def row(line: int, words: list[str]) -> Row:
        if len(words) <= max(columns):
            raise CommandError(f"line {line}: {quoted(' '.join(words))} is not x, y and z")
        return Row(line, [words[column] for column in columns])

    return gather(source, of_rows(itertools.starmap(row, lines)), of_cells)
