"""Reads a file of any format, which its extension names."""

import errno
import pkgutil
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from tensorwire.cli import stopping
from tensorwire.cli.formats.options import ReadOptions
from tensorwire.cli.formats.source import Contents, Source
from tensorwire.cli.problem import CommandError
from tensorwire.paths import user_path

_MEMBER = re.compile(r"(.*\.(?:npz|safetensors|hdf5|h5)(?:\.gz)?):/?(.+)", re.IGNORECASE)

# By name, so that a command which reads no table does not wait for Arrow to load.
READERS = {
    ".npy": "formats.arrays:npy",
    ".npz": "formats.arrays:npz",
    ".safetensors": "formats.arrays:safetensors_member",
    **dict.fromkeys((".hdf5", ".h5"), "formats.arrays:hdf5"),
    **dict.fromkeys((".parquet", ".parq", ".pq"), "formats.arrow:parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather"), "formats.arrow:ipc"),
    **dict.fromkeys((".jsonl", ".ndjson"), "formats.json_lines:read"),
    **dict.fromkeys((".csv", ".tsv"), "tables.read:read"),
    ".vec": "formats.words:read",
    **dict.fromkeys((".fvecs", ".ivecs", ".bvecs"), "formats.benchmark_sets:vecs"),
    **dict.fromkeys((".fbin", ".i8bin", ".u8bin"), "formats.benchmark_sets:bin_file"),
    **{f".{name}": f"formats.points:{name}" for name in ("ply", "pcd", "obj", "off", "pts")},
}
# What ``--format`` may say of standard input, and of a file with any other extension.
FORMATS = {"words": ".vec", "jsonl": ".jsonl"}


def read(source: Source) -> Contents:
    with naming_errors(source):
        contents: Contents = pkgutil.resolve_name(f"tensorwire.cli.{reader(source)}")(source)
    return contents


def reader(source: Source) -> str:
    return READERS[_kind(source)]


def is_text_table(source: Source) -> bool:
    return reader(source) == READERS[".csv"]


def _kind(source: Source) -> str:
    kind = ".parquet" if source.path and source.path.is_dir() else source.extension
    return kind if kind in READERS else FORMATS.get(source.options.format or "", ".csv")


@contextmanager
def naming_errors(source: Source) -> Iterator[None]:
    """Makes one line of whatever goes wrong in reading it."""
    kind = _kind(source)
    try:
        yield
        return
    except CommandError as error:
        problem = str(error)
    except ModuleNotFoundError as error:
        problem = f"reading {kind} needs {error.name}: pip install 'tensorwire[formats]'"
    except Exception as error:  # Each library has its own errors for a damaged file.
        problem = f"it cannot be read as {kind}{'.gz' * source.compressed}: {error}"
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            problem = f"{tempfile.gettempdir()} has no room to unpack it; set TMPDIR"
        elif isinstance(error, MemoryError) or (isinstance(error, OSError) and error.filename):
            raise
    raise CommandError(f"{source.label}: {problem}")


def label(argument: str) -> str:
    return "standard input" if argument == "-" else argument


def source(argument: str, options: ReadOptions) -> Source:
    if argument == "-":
        return Source(label(argument), None, None, options)
    named = _MEMBER.fullmatch(argument)
    path, member = (user_path(named[1]), named[2]) if named else (user_path(argument), None)
    if not path.exists():
        hint = f"; a stored tensor is written @{argument}" if argument.isidentifier() else ""
        raise CommandError(f"{path}: no such file{hint}")
    return Source(argument, path, member, options)


def rereadable(source: Source) -> Source:
    """Itself, or for a pipe a copy that lasts as long as the command."""
    if source.path is not None and (source.path.is_file() or source.path.is_dir()):
        return source
    folder = tempfile.TemporaryDirectory()
    stopping.cleanups.append(folder.cleanup)
    click.get_current_context().call_on_close(folder.cleanup)
    copy = Path(folder.name, source.path.name if source.path else "input")
    with click.open_file(source.path or "-", "rb") as pipe, copy.open("wb") as file:
        shutil.copyfileobj(pipe, file)
    return source._replace(path=copy)
