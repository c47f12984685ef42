"""The ``dedup`` and ``dbscan`` commands."""

from pathlib import Path
from typing import Any

import click
import numpy as np

from tensorwire.cli import files, rewriting
from tensorwire.cli.command import Job, op_command
from tensorwire.cli.flags import Command, measure_flags
from tensorwire.cli.formats.source import Contents
from tensorwire.cli.inputs import Inputs, input_flags
from tensorwire.cli.outputs import KINDS, Output
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.cli.server import Server, Tensor, server_flags
from tensorwire.paths import UserPath
from tensorwire.results import Array

# Numbers are checked and copied this many at a time, since a file may be mapped.
BLOCK_VALUES = 1 << 22

_PATH = UserPath(path_type=Path)
radius_option = click.option(
    "-r", "--radius", type=float, required=True, help="The largest distance between near rows."
)


@click.command(cls=Command)
@click.argument("argument", metavar="INPUT")
@radius_option
@measure_flags
@click.option("--against", metavar="INPUT", help="Remove the rows that are near one of these.")
@click.option("-o", "--output", type=_PATH, help="The rows that stay, in the input's format.")
@click.option("--report", type=_PATH, help="Each removed row, its original and their distance.")
@click.option("--id", metavar="COLUMN", help="The ids for the report. By default the column id.")
@input_flags
@server_flags
def dedup(
    server: Server,
    inputs: Inputs,
    argument: str,
    radius: float,
    measure: Any,
    against: str | None,
    output: Path | None,
    report: Path | None,
    id: str | None,
) -> None:
    """Remove each row that is within a radius of an earlier row that stays.

    The rows that stay keep all their columns. Without -o, it only counts the others.
    """
    source = None if argument.startswith("@") else inputs.source(argument)
    others = inputs.source(against) if against and not against.startswith("@") else None
    _check_apart([output, report], [each.path for each in (source, others) if each])
    copies = rewriting.extensions(source) if source else ()
    kept, listed = Output(output, (*copies, ".npy") if copies else KINDS), Output(report)
    listed.require_several("a report")
    if kept.stored is not None or listed.stored is not None:
        raise CommandError("dedup writes files; to store one, pass it to 'tensorwire put'")
    source = files.rereadable(source) if source and kept.kind in copies else source
    before = rewriting.version(source) if source and kept.kind in copies else []

    def read(name: str, source: Any) -> Contents:
        if source is None:
            return Contents(server.stored(name[1:]))
        # In a text table the ids must be known in any case, or they would pass for a coordinate.
        is_wanted = report or files.is_text_table(source)
        return _finite(name, inputs.contents(source, id="id" if id is None and is_wanted else id))

    rows = read(argument, source)
    originals = rows if against is None else read(against, others)
    if id and rows.ids is None and originals.ids is None:
        raise CommandError(f"--id: no input has a column named {quoted(id)}")
    if against is None:
        found = server.follow("find_duplicates", rows.vectors, radius, **measure)
    else:
        vectors = rows.vectors, originals.vectors
        found = _near_others(server, *vectors, radius, measure, named=bool(report))
    removed, nearest, distances = found

    if source and kept.kind in copies:
        with kept.replacing() as file:
            rewriting.copy(source, rows, _in_file(rows, removed), file, kept.kind)
            rewriting.check_unchanged(source, before)
    elif output:
        _write_vectors(kept, server.values(rows.vectors), removed)
    if report:
        columns = _named(rows, removed, "row", "id")
        columns |= _named(originals, nearest, "original", "original_id") | {"distance": distances}
        listed.rows({name: np.asarray(each) for name, each in columns.items()}, columns, {})
    count = f"{len(removed):,} of {rows.vectors.shape[0]:,} rows"
    click.echo(f"removed {count}" if output else f"would remove {count}; -o FILE gets the others")


@op_command
@click.argument("argument", metavar="INPUT")
@radius_option
@click.option(
    "--min-samples",
    type=int,
    default=5,
    show_default=True,
    help="The rows within the radius that make a row a core, itself included.",
)
@measure_flags
@click.option("--id", metavar="COLUMN", help="Show this column beside the numbers of the rows.")
def dbscan(
    job: Job, argument: str, radius: float, min_samples: int, measure: Any, id: str | None
) -> None:
    """Label each row with its cluster of dense rows, or with -1 for noise."""
    if not argument.startswith("@"):
        _check_apart([job.output.path], [job.inputs.source(argument).path])
    rows = _finite(argument, job.inputs.table(job.server, argument, id=id))
    if id is not None and rows.ids is None:
        raise CommandError(f"--id: no input has a column named {quoted(id)}")
    if job.output.stored is not None and (id is not None or rows.rows is not None):
        raise CommandError("a stored result holds no ids, and no numbers of rows; write a file")
    options = {"min_samples": min_samples, **measure}
    if job.stores("dbscan", rows.vectors, radius, **options):
        return
    labels, core = job.server.follow("dbscan", rows.vectors, radius, **options)
    columns = _named(rows, np.arange(len(labels)), "row", "id")
    ids = np.asarray(columns["id"]) if "id" in columns else None
    arrays = {"labels": labels, "core": core, "ids": ids, "rows": rows.rows}
    job.output.rows(arrays, columns | {"label": labels, "core": core}, {})


def _near_others(
    server: Server, rows: Tensor, others: Tensor, radius: float, measure: Any, *, named: bool
) -> tuple[Any, ...]:
    """As `find_duplicates` gives them. Counting is quicker, so only what it finds is searched."""
    removed = np.flatnonzero(server.follow("radius_count", rows, others, radius, **measure))
    if not (named and len(removed)):
        return removed, removed[:0], np.empty(0)
    found = server.follow("knn", server.values(rows)[removed], others, 1, **measure)
    return removed, found.indices[:, 0], found.distances[:, 0]


def _check_apart(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    """An output would replace an input of its name, or become a part of one that is a folder."""
    targets = {path: path.resolve() for path in outputs if path}
    if len({*targets.values()}) < len([*filter(None, outputs)]):
        raise CommandError(f"{outputs[0]}: -o and --report must be different files")
    for name, target in targets.items():
        existing = [each for each in (target, *target.parents) if each.exists()]
        for path in filter(None, inputs):
            if any(map(path.samefile, existing)):
                raise CommandError(f"{name}: writing it would change the input {path}")


def _blocks(matrix: Array) -> list[slice]:
    step = max(BLOCK_VALUES // max(matrix.shape[1], 1), 1)
    return [slice(start, start + step) for start in range(0, len(matrix) or 1, step)]


def _finite(argument: str, contents: Contents) -> Contents:
    """A row with NaN is near no other, so it would pass for an original."""
    label, vectors = files.label(argument), contents.vectors
    if len(vectors.shape) != 2:
        raise CommandError(f"{label}: it must hold a matrix, got the shape {vectors.shape}")
    for block in _blocks(vectors) if isinstance(vectors, np.ndarray) else ():
        for row in np.flatnonzero(~np.isfinite(vectors[block]).all(axis=1))[:1]:
            row = _in_file(contents, row + block.start)
            raise CommandError(f"{label}: row {row} has NaN or infinity")
    return contents


def _in_file(contents: Contents, rows: Any) -> Any:
    """From numbers of vectors to the file's rows, which differ after ``--skip-missing``."""
    return rows if contents.rows is None else contents.rows[rows]


def _named(contents: Contents, rows: Array, number: str, id: str) -> dict[str, Any]:
    """A column of the file's rows, and one of their ids if it has any."""
    rows = _in_file(contents, rows)
    return {number: rows} | ({} if contents.ids is None else {id: contents.ids.take(rows)})


def _write_vectors(output: Output, vectors: Array, removed: Array) -> None:
    stays = np.ones(len(vectors), bool)
    stays[removed] = False
    blocks = (vectors[block][stays[block]] for block in _blocks(vectors))
    output.blocks("vectors", (int(stays.sum()), vectors.shape[1]), blocks)
