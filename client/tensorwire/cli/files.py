"""Reads .npy, .npz and .safetensors files. Nothing is unpickled."""

import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from tokenize import TokenError

import numpy as np
import safetensors

from tensorwire.cli.problem import CommandError, quoted
from tensorwire.cli.safetensors_file import Reader
from tensorwire.results import Array

# What the libraries raise for a file that is damaged, cut short, or of another format.
UNREADABLE = (
    *(ValueError, TypeError, AttributeError, OverflowError, EOFError, TokenError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error, safetensors.SafetensorError),
)


def _npy(path: Path, member: str | None) -> Array:
    # Mapped, so that a file larger than memory can be sent.
    return np.lib.format.open_memmap(path, mode="r")  # type: ignore[no-any-return,no-untyped-call,unused-ignore]


def _npz(path: Path, member: str | None) -> Array:
    with zipfile.ZipFile(path) as archive:
        entries = {name.removesuffix(".npy"): name for name in archive.namelist()}
        with archive.open(entries[_choose(path, entries, member)]) as entry:
            return np.lib.format.read_array(entry, allow_pickle=False)  # type: ignore[no-any-return,no-untyped-call,unused-ignore]


def _safetensors(path: Path, member: str | None) -> Array:
    with safetensors.safe_open(path, "numpy") as file:
        name = _choose(path, file.keys(), member)
        if file.get_slice(name).get_dtype() != "BF16":
            return np.asarray(file.get_tensor(name))
    return Reader(path).values(name)


def _choose(path: Path, names: Iterable[str], member: str | None) -> str:
    names = sorted(names)
    if member in names or (member is None and len(names) == 1):
        return member or names[0]
    if not names:
        raise CommandError("it holds no tensor")
    listed = ", ".join(map(repr, names[:10])) + ", ..." * (len(names) > 10)
    if member is None:
        raise CommandError(f"it holds {listed}; pick one, as in {path}:{names[0]}")
    raise CommandError(f"it holds no tensor named {quoted(member)}, only {listed}")


READERS: dict[str, Callable[[Path, str | None], Array]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".safetensors": _safetensors,
}
