"""The commands for stored tensors, and ``info``."""

import dataclasses
import math
from typing import Any

import click
import numpy as np

from tensorwire.casting import cast
from tensorwire.cli import text
from tensorwire.cli.command import Job, op_command
from tensorwire.cli.flags import Command, dtype_option, persistent_option
from tensorwire.cli.inputs import Inputs, input_flags
from tensorwire.cli.problem import CommandError
from tensorwire.cli.server import Server, server_flags
from tensorwire.results import StoredTensor

name_argument = click.argument("name", callback=lambda _, __, name: name.removeprefix("@"))
version_option = click.option(
    "--if-version", metavar="VERSION", help="Write only while the tensor has this version."
)


@click.command(cls=Command)
@name_argument
@click.argument("source", metavar="INPUT")
@dtype_option("Store it as this type, such as float32. A text table is otherwise float64.")
@persistent_option
@version_option
@input_flags
@server_flags
def put(server: Server, inputs: Inputs, name: str, source: str, **options: Any) -> None:
    """Store INPUT under NAME, replacing what was there."""
    server.require_store(create=True)
    if server.is_embedded and options["persistent"] is False:
        raise CommandError("--no-persistent would lose the tensor when this command ends")
    tensor = inputs.load(server, source)
    if dtype := options.pop("dtype"):
        if isinstance(tensor, StoredTensor) and tensor.name == name and not options["if_version"]:
            options["if_version"] = tensor.version  # Or a write during the cast would be lost.
        tensor = cast(f"the values of {source}", server.values(tensor), np.dtype(dtype))
    text.describe([server.transfer("put", name, tensor, **options)])


@click.command(cls=Command)
@name_argument
@click.argument("source", metavar="INPUT")
@version_option
@input_flags
@server_flags
def append(server: Server, inputs: Inputs, name: str, source: str, if_version: str | None) -> None:
    """Add INPUT's rows to the stored NAME, or create it."""
    server.require_store(create=True)
    rows = inputs.load(server, source)
    text.describe([server.transfer("append", name, rows, if_version=if_version)])


@op_command
@name_argument
@click.option("--rows", metavar="ROWS", help="Only these: a list like 3,10-19, or an input.")
def get(job: Job, name: str, rows: str | None) -> None:
    """Fetch the stored tensor NAME."""
    server, tensor = job.server, job.server.stored(name)
    count = math.prod(tensor.shape[:1])
    if rows is None and job.output.on_screen and count > text.SCREEN_ROWS:
        first = server.transfer("get", name, indices=np.arange(text.SCREEN_ROWS))
        text.show_matrix(first, tensor.shape)
        return
    indices = None if rows is None else job.inputs.rows(server, rows, count)
    if not job.stores("get", name, indices=indices):
        job.output.tensors({"tensor": server.transfer("get", name, indices=indices)})


@click.command("list", cls=Command)
@server_flags
def list_tensors(server: Server) -> None:
    """List the stored tensors."""
    server.require_store()
    text.describe(server.call("list_tensors"))


@click.command(cls=Command)
@name_argument
@version_option
@server_flags
def delete(server: Server, name: str, if_version: str | None) -> None:
    """Remove the stored tensor NAME, if there is one."""
    server.require_store()
    server.call("delete", name, if_version=if_version)


@click.command(cls=Command)
@server_flags
def info(server: Server) -> None:
    """Show the server's version, back end and memory."""
    for name, value in dataclasses.asdict(server.call("info")).items():
        if value != "":
            click.echo(f"{name}: {text.size_text(value) if isinstance(value, int) else value}")
