"""Gathers the commands, and turns every failure into one line and an exit status."""

import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

import click

import tensorwire
from tensorwire.cli import (
    collection,
    distances,
    health,
    pairs,
    search,
    stopping,
    store,
    tensors,
    tokens,
)
from tensorwire.cli.problem import CommandError
from tensorwire.cli.progress import say
from tensorwire.errors import TensorwireError
from tensorwire.interrupts import INTERRUPTED


@click.group(
    commands=[
        *(pairs.dedup, pairs.dbscan),
        *(search.knn, search.radius_search, distances.cdist, distances.cos_sim),
        *(tensors.cross, tensors.quantize, tensors.dequantize, tensors.transpose, tensors.matmul),
        *(store.put, store.append, store.get, store.list_tensors, store.delete, store.info),
        collection.collection,
        *(health.health, tokens.token),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(tensorwire.__version__, message="tensorwire %(version)s")
def commands() -> None:
    """Exact search, distances and other tensor ops.

    An input is a file of vectors, - for standard input, or @NAME for a stored tensor. A file may be
    a text table, NumPy, safetensors, Parquet, Arrow, JSON Lines, HDF5, a benchmark set, word
    vectors or a mesh. Without --server, the command computes in its own process.

    \b
      tensorwire knn queries.npy corpus.parquet --id title -k 10
      tensorwire dedup train.parquet --metric cosine -r 0.05 -o clean.parquet
      tensorwire cdist towns.csv --columns east,north -o distances.npy
      tensorwire put docs embeddings.safetensors:text --server host:50051
    """


def main() -> int:
    # Unwind as for Ctrl-C, so that no partial file stays behind.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda number, frame: sys.exit(128 + number))
    stopping.exit_soon_after_a_signal()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Ids and fields may be in any script.
        sys.stdout.reconfigure(encoding="utf-8")
    if (status := run(sys.argv[1:])) == INTERRUPTED:
        os._exit(status)  # All is closed, and Python would take up to a second to unload Numba.
    return status


def run(arguments: Sequence[str]) -> int:
    """Runs one command line and gives its exit status."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = lambda message, *_, **__: say(f"note: {message}")
            return commands.main(arguments or ["--help"], "tensorwire", standalone_mode=False) or 0
    except (click.Abort, KeyboardInterrupt):
        say("interrupted")
        return INTERRUPTED
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "tensorwire"
        say(f"error: {error.format_message()} See '{command} --help'.")
        return error.exit_code
    except (CommandError, TensorwireError) as error:
        say(f"error: {error}")
    except OSError as error:
        say(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except MemoryError as error:
        say(f"error: out of memory. {error}")
    return 1
