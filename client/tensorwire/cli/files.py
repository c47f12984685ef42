"""Reads a file of any format, which its extension names."""

import errno
import pkgutil
import re
import tempfile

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


def read(argument: str, options: ReadOptions) -> Contents:
    source = _source(argument, options)
    kind = ".parquet" if source.path and source.path.is_dir() else source.extension
    if kind not in READERS:
        kind = FORMATS.get(options.format or "", ".csv")
    try:
        contents: Contents = pkgutil.resolve_name(f"tensorwire.cli.{READERS[kind]}")(source)
        return contents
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


def _source(argument: str, options: ReadOptions) -> Source:
    if argument == "-":
        return Source(label(argument), None, None, options)
    named = _MEMBER.fullmatch(argument)
    path, member = (user_path(named[1]), named[2]) if named else (user_path(argument), None)
    if not path.exists():
        hint = f"; a stored tensor is written @{argument}" if argument.isidentifier() else ""
        raise CommandError(f"{path}: no such file{hint}")
    return Source(argument, path, member, options)
