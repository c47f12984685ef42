"""Writes a result to the terminal, a pipe, or a file that appears only once it is whole."""

import functools
import itertools
import math
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import click
import numpy as np
import safetensors.numpy

from tensorwire.cli import progress, stopping, text
from tensorwire.cli.flags import Flag, flag_set
from tensorwire.cli.problem import CommandError
from tensorwire.cli.safetensors_file import Entry, Writer
from tensorwire.paths import UserPath
from tensorwire.results import Array, DType

ARCHIVES = (".npz", ".safetensors")
TABLES = {".csv": ",", ".tsv": "\t", ".txt": " "}
KINDS = (".npy", *ARCHIVES, *TABLES, ".jsonl", ".parquet")


class Output:
    """Made before any work, so that a path that cannot be written is refused at once."""

    def __init__(self, path: Path | None, kinds: Sequence[str] = KINDS) -> None:
        self.path = path
        self.kind = next((each for each in kinds if str(path).lower().endswith(each)), "")
        # The name to store the result under. With a file's extension, @x.npy is a file.
        self.stored = None
        if str(path).startswith("@") and not self.kind:
            self.stored = str(path)[1:]
        self.on_screen = path is None and sys.stdout.isatty()
        self.holds_several = self.kind in ARCHIVES
        self.is_json = self.kind == ".jsonl"
        self._delimiter = TABLES.get(self.kind or ".csv", "")
        if path is None or self.stored is not None:
            return
        if not self.kind:
            raise CommandError(f"{path}: an output's name must end in one of {', '.join(kinds)}")
        self._target = path.resolve()
        if self._target.exists() and not self._target.is_file():
            raise CommandError(f"{path}: it exists, and is not a plain file")
        self._partial = self._target.with_name(f".tensorwire-{secrets.token_hex(6)}.partial")
        with self._naming_errors():
            self._partial.touch(exist_ok=False)
        stopping.cleanups.append(remove := functools.partial(self._partial.unlink, missing_ok=True))
        click.get_current_context().call_on_close(remove)

    def require_several(self, what: str, *, storable: bool = False) -> None:
        if self.stored is not None and not storable:
            raise CommandError("a stored result holds no ids or fields; write a file")
        if self.kind == ".npy":
            raise CommandError(f"{self.path}: a .npy file holds one tensor, not {what}; use .npz")

    def rows(self, arrays: text.Columns, columns: text.Columns, fields: text.Columns) -> None:
        """`tensors`, with ``fields`` after the other columns. What is None is left out."""
        if fields and self.holds_several:
            progress.say("note: an archive holds no fields; a .parquet, .jsonl or .csv file does")
        columns = {**columns, **{text.column_name(name): fields[name] for name in fields}}
        self.tensors(*({n: v for n, v in d.items() if v is not None} for d in (arrays, columns)))

    def tensors(self, arrays: dict[str, Array], columns: text.Columns | None = None) -> None:
        """An archive gets ``arrays``. A table gets ``columns``, or like .npy the first array."""
        name, first = next(iter(arrays.items()))
        if self.holds_several:
            self._archive(arrays)
        elif columns is None and self.on_screen:
            text.show_matrix(first, first.shape)
        elif columns is None or self.kind == ".npy":
            self.blocks(name, first.shape, [first])
        elif self.on_screen:
            text.show_columns(columns)
        elif self._delimiter:
            self._text(text.column_lines(columns, self._delimiter))
        else:
            self._records([columns])

    def blocks(self, name: str, shape: tuple[int, ...], blocks: Iterable[Array]) -> None:
        """One tensor from its consecutive pieces. Only an archive needs it whole in memory."""
        blocks = iter(blocks)
        first = next(blocks)
        blocks = itertools.chain([first], blocks)
        if self.holds_several:
            whole, filled = np.empty(math.prod(shape), first.dtype), 0
            for block in blocks:
                whole[filled : (filled := filled + block.size)] = block.ravel()
            self._archive({name: whole.reshape(shape)})
        elif self.kind == ".npy":
            self._npy(shape, first.dtype, blocks)
        elif self._delimiter:
            self._text(line for each in blocks for line in text.matrix_lines(each, self._delimiter))
        else:
            self._records({name: text.as_rows(block)} for block in blocks)

    @contextmanager
    def model(
        self, entries: Mapping[str, Entry], metadata: Mapping[str, str]
    ) -> Iterator[Writer | None]:
        """A .safetensors file to fill a tensor at a time, or None if no output was named."""
        if self.path is None:
            yield None
            return
        if self.kind != ".safetensors":
            raise CommandError(f"{self.path}: a whole model needs a .safetensors file")
        with self.replacing(sum(entry.nbytes for entry in entries.values())) as file:
            yield Writer(file, entries, metadata)

    def _npy(self, shape: tuple[int, ...], dtype: DType, blocks: Iterable[Array]) -> None:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        with self.replacing(math.prod(shape) * dtype.itemsize) as file:
            np.lib.format.write_array_header_1_0(file, header)  # type: ignore[no-untyped-call,unused-ignore]
            for block in blocks:
                file.write(block.ravel().data)

    def _archive(self, arrays: dict[str, Array]) -> None:
        # NumPy would pickle strings that are objects.
        arrays = {name: a.astype(str) if a.dtype == object else a for name, a in arrays.items()}
        with self.replacing() as file:
            if self.kind == ".npz":
                np.savez(file, **arrays)  # type: ignore[arg-type,unused-ignore]
                return
            numeric = {name: array for name, array in arrays.items() if array.dtype.kind != "U"}
            file.write(safetensors.numpy.save(numeric))
        if left_out := " and ".join(name for name in arrays if name not in numeric):
            progress.say(f"note: {self.path}: it cannot hold text, so it has no {left_out}")

    def _records(self, parts: Iterable[text.Columns]) -> None:
        if self.is_json:
            self._text(line for part in parts for line in text.json_lines(part))
            return
        from tensorwire.cli.formats import arrow

        with self.replacing() as file:
            arrow.write_parquet(file, parts)

    def _text(self, lines: Iterable[str]) -> None:
        if self.path is None:
            sys.stdout.writelines(lines)
            sys.stdout.flush()
            return
        with self.replacing() as file:
            file.writelines(map(str.encode, lines))

    @contextmanager
    def replacing(self, needed: int = 0) -> Iterator[IO[bytes]]:
        """A file to write, of perhaps ``needed`` bytes, which then becomes the output."""
        if needed > (free := shutil.disk_usage(self._partial).free):
            raise CommandError(f"{self.path}: it needs {needed:,} bytes, and {free:,} are free")
        with self._naming_errors():
            if self._target.exists():
                shutil.copymode(self._target, self._partial)
            with self._partial.open("wb") as file:
                yield file
            self._partial.replace(self._target)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CommandError(f"{self.path}: it cannot be written: {error.strerror}") from None


_HELP = f"A file of {', '.join(KINDS)}, or @NAME to store it. By default a table, or CSV in a pipe."
_FLAG = Flag(["-o", "--output", "path"], type=UserPath(path_type=Path), help=_HELP)
output_flags = flag_set(Flag.heading, "output", Output, _FLAG)
