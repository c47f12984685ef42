"""Sends one file's ids, vectors and fields to a collection, in batches."""

from typing import Any, NamedTuple

import numpy as np

from tensorwire.cli import progress
from tensorwire.cli.formats import labels
from tensorwire.cli.formats.source import Contents
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.errors import InvalidArgumentError, TensorwireError
from tensorwire.results import Array, CollectionInfo

# Of vectors, ids and fields together. Each batch is one write, with one flush of the disk.
BATCH_BYTES = 16 << 20


class Upload(NamedTuple):
    """Ids and fields are Arrow columns."""

    ids: Any
    vectors: Array
    fields: dict[str, Any]


def prepare(contents: Contents, info: CollectionInfo, first_id: int | None) -> Upload:
    """The file's columns in the collection's types."""
    import pyarrow as pa

    from tensorwire.collection.columns import check_name

    vectors = np.atleast_2d(contents.vectors)
    if vectors.shape[1:] != (info.dim,):
        raise CommandError(
            f"its vectors have shape {vectors.shape}, but {quoted(info.name)} has dim {info.dim}"
        )
    if first_id is None:
        ids = labels.ids(contents, info.id_type)
    elif -(2**63) <= first_id < 2**63 - len(vectors):
        ids = pa.array(first_id + np.arange(len(vectors), dtype=np.int64))
    else:
        raise CommandError(f"from --first-id {first_id}, its ids do not fit 64 bits")
    fields = {}
    for name in contents.fields:
        try:
            check_name("a field's name", name)
            fields[name] = labels.field(contents, name, info.fields.get(name))
        except (CommandError, InvalidArgumentError) as error:
            raise CommandError(
                f"{error}; to leave it out, name the fields to store with --fields"
            ) from None
    return Upload(ids, vectors, fields)


def send(collection: Any, upload: Upload, timeout: float | None) -> None:
    ids, vectors, fields = upload
    size = ids.nbytes + vectors.nbytes + sum(column.nbytes for column in fields.values())
    step = max(BATCH_BYTES * len(ids) // max(size, 1), 1)
    with progress.bar("upsert", " rows") as report:
        for start in range(0, len(ids), step):
            report(start, len(ids))
            rows = slice(start, start + step)
            batch = {name: column[rows] for name, column in fields.items()}
            try:
                collection.upsert(ids[rows], vectors[rows], fields=batch, timeout=timeout)
            except TensorwireError as error:
                if not start:
                    raise
                raise CommandError(
                    f"{error}; the first {start:,} rows are stored, and are safe to send again"
                ) from None
