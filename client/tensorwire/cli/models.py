"""Quantises a whole model in a .safetensors file, and restores it, one tensor at a time.

Each weight NAME, a float tensor of two axes or more, becomes NAME.codes and NAME.max_abs. The
archive's metadata records their channel axis and each weight's own type, beside the model's.
"""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tensorwire.cli import progress, text
from tensorwire.cli.command import Job
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.cli.safetensors_file import CODES, FLOATS, Entry, Reader, Writer, decode, encode
from tensorwire.errors import InvalidArgumentError
from tensorwire.paths import user_path
from tensorwire.results import Array

RECORD = "tensorwire.quantized"
FORMAT = 1
_CODE_TYPES = {"int8": "I8", "int16": "I16"}
# Errors are summed in float64, this many values at a time.
_BLOCK = 1 << 16


class Outcome(NamedTuple):
    """A row of the table. The sums are of squares."""

    shape: str
    dtype: str
    size: int
    new_size: int
    max_error: float = 0.0
    error_sum: float = 0.0
    value_sum: float = 0.0


def open_model(argument: str) -> Reader | None:
    """None unless ``argument`` is a whole .safetensors file, and not one tensor of it."""
    path = user_path(argument)
    if argument.startswith("@") or path.suffix.lower() != ".safetensors" or not path.is_file():
        return None
    try:
        return Reader(path)
    except Exception as error:
        raise CommandError(f"{argument}: it cannot be read as .safetensors: {error}") from None


def quantize(job: Job, model: Reader, dtype: str, axis: int) -> None:
    """Without an output file it shows only the table."""
    entries, types = _planned(model, dtype, axis)
    record = json.dumps({"format": FORMAT, "channel_axis": axis, "types": types})
    table, metadata = {}, model.metadata | {RECORD: record}
    with job.output.model(entries, metadata) as archive, progress.bar("quantize", "B") as report:
        for name, entry in _reported(model.entries, report):
            described = text.shape_text(entry.shape), entry.dtype, entry.nbytes
            if name in types:
                new_size = sum(entries[part].nbytes for part in _parts(name))
                errors = _quantize_weight(job, model, archive, name, dtype, axis)
                table[name] = Outcome(*described, new_size, *errors)
            else:
                table[name] = Outcome(*described, entry.nbytes)
                if archive:
                    archive.write(name, model.bytes(name))
    _show(table)
    if archive is None:
        progress.say("note: nothing was written; pass -o FILE.safetensors to keep the codes")


def dequantize(job: Job, archive: Reader) -> None:
    axis, types = _read_record(archive)
    entries = dict(archive.entries)
    for name, dtype in types.items():
        codes, _ = (entries.pop(part) for part in _parts(name))
        entries[name] = _entry(dtype, codes.shape)
    metadata = {key: value for key, value in archive.metadata.items() if key != RECORD}
    with job.output.model(entries, metadata) as model, progress.bar("dequantize", "B") as report:
        if model is None:
            raise CommandError(f"{archive.path}: it is a whole model; pass -o FILE.safetensors")
        for name, _ in _reported(entries, report):
            if name not in types:
                model.write(name, archive.bytes(name))
                continue
            with _naming(archive, name):
                parts = map(archive.values, _parts(name))
                model.write(name, _restored(job, *parts, axis=axis, dtype=types[name]))


def _parts(name: str) -> tuple[str, str]:
    return f"{name}.codes", f"{name}.max_abs"


def _entry(dtype: str, shape: tuple[int, ...]) -> Entry:
    return Entry(dtype, shape, math.prod(shape) * np.dtype((FLOATS | CODES)[dtype]).itemsize)


def _planned(model: Reader, dtype: str, axis: int) -> tuple[dict[str, Entry], dict[str, str]]:
    """The archive's tensors, and the type of each weight that is to be quantised."""
    if RECORD in model.metadata:
        raise CommandError(f"{model.path}: it is already quantised")
    entries, types, weights = {}, {}, _weights(model.entries)
    for name, entry in model.entries.items():
        if name not in weights:
            entries[name] = entry
            continue
        if not -len(entry.shape) <= axis < len(entry.shape):
            raise CommandError(
                f"--channel-axis must be an axis of every weight, got {axis}, "
                f"and {quoted(name)} has shape {entry.shape}"
            )
        codes, max_abs = _parts(name)
        if taken := model.entries.keys() & {codes, max_abs}:
            raise CommandError(f"{model.path}: the codes need the name {quoted(min(taken))}")
        entries[codes] = _entry(_CODE_TYPES[dtype], entry.shape)
        entries[max_abs] = _entry("F32", (entry.shape[axis],))
        types[name] = entry.dtype
    if not types:
        raise CommandError(
            f"{model.path}: it holds no float weights of two axes or more; "
            f"pick a tensor, as in {model.path}:NAME"
        )
    return entries, types


def _weights(entries: Mapping[str, Entry]) -> set[str]:
    """The tensors to quantise, which leave out the scales of layers that are quantised already.

    Those lie beside codes, such as FP8, in their layer. Since a shard may have them without their
    codes, their name counts too.
    """
    large = {name: entry for name, entry in entries.items() if len(entry.shape) > 1}
    coded = {name.rpartition(".")[0] for name, entry in large.items() if entry.dtype not in FLOATS}
    weights = set()
    for name, entry in large.items():
        layer, _, own_name = name.rpartition(".")
        is_scale = "scale" in own_name.lower() or (layer and layer in coded)
        if entry.dtype in FLOATS and entry.nbytes and not is_scale:
            weights.add(name)
    return weights


def _read_record(archive: Reader) -> tuple[int, dict[str, str]]:
    try:
        record = json.loads(archive.metadata[RECORD])
        if record["format"] != FORMAT:
            raise CommandError(f"{archive.path}: its format is newer; upgrade tensorwire")
        for name, dtype in record["types"].items():
            codes, max_abs = (archive.entries[part] for part in _parts(name))
            if dtype not in FLOATS or codes.dtype not in CODES or max_abs.dtype != "F32":
                raise ValueError
        return int(record["channel_axis"]), record["types"]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise CommandError(f"{archive.path}: its {RECORD} does not describe its tensors") from None


def _quantize_weight(
    job: Job, model: Reader, archive: Writer | None, name: str, dtype: str, axis: int
) -> tuple[float, float, float]:
    """Gives the errors of what `dequantize` will restore, as `Outcome` has them."""
    weight, own_type = model.values(name), model.entries[name].dtype
    with _naming(model, name):
        parts = job.server.call("quantize", weight, dtype=dtype, channel_axis=axis)
    if archive:
        for part, array in zip(_parts(name), parts, strict=True):
            archive.write(part, array)
    restored = decode(_restored(job, *parts, axis=axis, dtype=own_type), own_type)
    largest = error_sum = value_sum = 0.0
    for start in range(0, weight.size, _BLOCK):
        values = weight.ravel()[start : start + _BLOCK].astype(np.float64)
        errors = np.abs(restored.ravel()[start : start + _BLOCK] - values)
        largest = max(largest, errors.max())
        error_sum += np.square(errors).sum()
        value_sum += np.square(values).sum()
    return largest, error_sum, value_sum


def _restored(job: Job, *parts: Array, axis: int, dtype: str) -> Array:
    return encode(job.server.call("dequantize", *parts, channel_axis=axis), dtype)


@contextmanager
def _naming(file: Reader, name: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise CommandError(f"{file.path}:{name}: {error}") from None


def _reported(entries: Mapping[str, Entry], report: progress.Report) -> Iterator[tuple[str, Entry]]:
    done, total = 0, sum(entry.nbytes for entry in entries.values())
    for name, entry in entries.items():
        report(done, total)
        yield name, entry
        done += entry.nbytes


def _show(table: Mapping[str, Outcome]) -> None:
    _, _, sizes, new_sizes, largest, errors, values = zip(*table.values(), strict=True)
    total = Outcome("", "", sum(sizes), sum(new_sizes), max(largest), sum(errors), sum(values))
    lines = [["tensor", "shape", "dtype", "size", "new_size", "max_error", "relative_error"]]
    for name, row in [*table.items(), ("total", total)]:
        relative = math.sqrt(row.error_sum / row.value_sum) if row.error_sum else 0
        sizes = text.size_text(row.size), text.size_text(row.new_size)
        errors = f"{row.max_error:.3g}", f"{relative:.3g}"
        lines.append([text.inert(name), row.shape, row.dtype, *sizes, *errors])
    text.report(lines)
