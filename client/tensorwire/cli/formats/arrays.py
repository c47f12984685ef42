"""Files of whole arrays: .npy, .npz, .safetensors and HDF5. Nothing is unpickled."""

import math
import zipfile
from typing import Any

import numpy as np
import safetensors

from tensorwire.cli.formats import spool
from tensorwire.cli.formats.source import Contents, Source
from tensorwire.cli.problem import CommandError
from tensorwire.cli.safetensors_file import Reader
from tensorwire.results import Array


def npy(source: Source) -> Contents:
    with source.plain_file() as path:
        array = np.lib.format.open_memmap(path, mode="r")  # type: ignore[no-untyped-call,unused-ignore]
        if path.stat().st_size > array.offset + array.nbytes:
            raise CommandError(f"more follows its array of shape {array.shape}; save it as one")
    return Contents(array)


def npz(source: Source) -> Contents:
    with source.plain_file() as path, zipfile.ZipFile(path) as archive:
        entries = {name.removesuffix(".npy"): name for name in archive.namelist()}
        with archive.open(entries[source.choose(entries)]) as entry:
            return Contents(np.lib.format.read_array(entry, allow_pickle=False))  # type: ignore[no-untyped-call,unused-ignore]


def safetensors_member(source: Source) -> Contents:
    with source.plain_file() as path, safetensors.safe_open(path, "numpy") as file:
        name = source.choose(file.keys())
        if file.get_slice(name).get_dtype() == "BF16":
            return Contents(Reader(path).values(name))
        return Contents(np.asarray(file.get_tensor(name)))


def hdf5(source: Source) -> Contents:
    import h5py

    with source.plain_file() as path, h5py.File(path, "r") as file:
        names: list[str] = []
        file.visit(names.append)  # It follows no link to another file.
        data = file[source.choose(name for name in names if isinstance(file[name], h5py.Dataset))]
        _check_dataset(data)
        offset = data.id.get_offset()
        if offset is not None and data.id.get_type() == h5py.h5t.py_create(data.dtype):
            return Contents(np.memmap(path, data.dtype, "r", offset, data.shape))
        return Contents(_unpacked(data))


def _check_dataset(data: Any) -> None:
    if data.dtype.kind not in "biuf" or data.shape is None:
        raise CommandError(f"it must hold booleans, integers or floats, got {data.dtype}")
    if data.external or data.is_virtual:
        raise CommandError("its values are in other files; name one of those")
    # HDF5 would make up what was never written, to any size that the header states.
    if data.chunks:
        chunks = (-(-extent // step) for extent, step in zip(data.shape, data.chunks, strict=True))
        whole = data.id.get_num_chunks() >= math.prod(chunks)
    else:
        whole = data.id.get_storage_size() > 0 or not data.size
    if not whole:
        raise CommandError(f"its shape is {data.shape}, but not all of that was written")


def _unpacked(data: Any) -> Array:
    if data.size <= spool.BLOCK_VALUES:
        return np.asarray(data[()])
    # Whole chunks, so that none is decompressed twice.
    rows = data.chunks[0] if data.chunks else 1
    step = max(spool.BLOCK_VALUES // math.prod(data.shape[1:]) // rows, 1) * rows
    return spool.spool(data[start : start + step] for start in range(0, len(data), step))
