"""Reads a file of any format, which its extension names."""

import csv
import errno
import itertools
import re
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from tokenize import TokenError

import safetensors

from tensorwire.cli.formats import (
    arrays,
    arrow,
    benchmark_sets,
    json_lines,
    list_cells,
    points,
    words,
)
from tensorwire.cli.formats.options import ReadOptions
from tensorwire.cli.formats.source import Contents, Source
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.cli.tables.read import read_table
from tensorwire.cli.tables.records import SAMPLE_LINES
from tensorwire.paths import user_path

# What the libraries raise for a file that is damaged, cut short, or of another format.
UNREADABLE = (
    *(ValueError, TypeError, AttributeError, OverflowError, EOFError, TokenError, RuntimeError),
    *(LookupError, NameError, OSError, csv.Error, zipfile.BadZipFile, zlib.error),
    safetensors.SafetensorError,
)
_MEMBER = re.compile(r"(.*\.(?:npz|safetensors|hdf5|h5)(?:\.gz)?):/?(.+)", re.IGNORECASE)


def _table(source: Source) -> Contents:
    options = source.options
    with source.text() as text:
        start = list(itertools.islice(text, options.skip_lines + SAMPLE_LINES))
        lines = itertools.chain(start, text)
        if options.vector is not None and (header := list_cells.find_header(start, options)):
            return list_cells.read(lines, *header, options)
        list_cells.refuse_lists(start, options)
        contents = read_table(lines, options, source.label)
    if options.vector is not None and contents.names and options.columns is None:
        warnings.warn(
            f"{source.label}: it has no column {quoted(options.vector)}, so each cell is a number",
            stacklevel=1,
        )
    return contents


Reader = Callable[[Source], Contents]

READERS: dict[str, Reader] = {
    ".npy": arrays.npy,
    ".npz": arrays.npz,
    ".safetensors": arrays.safetensors_member,
    **dict.fromkeys((".hdf5", ".h5"), arrays.hdf5),
    ".parquet": arrow.parquet,
    **dict.fromkeys((".arrow", ".arrows", ".feather"), arrow.ipc),
    **dict.fromkeys((".jsonl", ".ndjson"), json_lines.read),
    **dict.fromkeys((".csv", ".tsv"), _table),
    ".vec": words.read,
    ".fvecs": partial(benchmark_sets.vecs, "<f4"),
    ".ivecs": partial(benchmark_sets.vecs, "<i4"),
    ".bvecs": partial(benchmark_sets.vecs, "u1"),
    ".fbin": partial(benchmark_sets.bin_file, "<f4"),
    ".u8bin": partial(benchmark_sets.bin_file, "u1"),
    ".i8bin": partial(benchmark_sets.bin_file, "i1"),
    ".ply": points.ply,
    ".obj": points.obj,
    ".off": points.off,
    ".pts": points.pts,
}
# What ``--format`` may say of standard input, and of a file with any other extension.
FORMATS = {"words": ".vec", "jsonl": ".jsonl"}


def read(argument: str, options: ReadOptions) -> Contents:
    source = _source(argument, options)
    kind = _kind(source)
    try:
        return READERS[kind](source)
    except CommandError as error:
        problem = str(error)
    except ModuleNotFoundError as error:
        problem = f"reading {kind} needs {error.name}: pip install 'tensorwire[formats]'"
    except UnicodeError:
        problem = (
            f"it is not {options.encoding.removesuffix('-sig').upper()} text; save it as UTF-8, "
            "or pass --encoding, such as utf-16 or cp1252"
        )
    except UNREADABLE as error:
        problem = f"it cannot be read as {kind}{'.gz' * source.compressed}: {error}"
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            problem = f"{tempfile.gettempdir()} has no room to unpack it; set TMPDIR"
        elif isinstance(error, OSError) and error.filename:
            raise
    raise CommandError(f"{source.label}: {problem}")


def label(argument: str) -> str:
    return "standard input" if argument == "-" else argument


def _source(argument: str, options: ReadOptions) -> Source:
    if argument == "-":
        return Source(label(argument), None, None, options)
    named = _MEMBER.fullmatch(argument)
    path, member = (user_path(named[1]), named[2]) if named else (user_path(argument), None)
    if not path.exists():
        hint = f"; a stored tensor is written @{argument}" if argument.isidentifier() else ""
        raise CommandError(f"{path}: no such file{hint}")
    return Source(argument, path, member, options)


def _kind(source: Source) -> str:
    if (path := source.path) is not None:
        if path.is_dir():
            return ".parquet"
        if (
            kind := (path.with_suffix("") if source.compressed else path).suffix.lower()
        ) in READERS:
            return kind
    return FORMATS.get(source.options.format or "", ".csv")
