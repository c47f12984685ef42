"""Declares a command that reads tensors, calls a server and writes a result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import click

from tensorwire.cli import text
from tensorwire.cli.flags import Command
from tensorwire.cli.inputs import Inputs, input_flags
from tensorwire.cli.outputs import Output, output_flags
from tensorwire.cli.server import Server, Tensor, server_flags


class Job(NamedTuple):
    server: Server
    inputs: Inputs
    output: Output

    def load(self, argument: str) -> Tensor:
        return self.inputs.load(self.server, argument)

    def stores(self, op: str, *arguments: Any, **options: Any) -> bool:
        """Under ``-o @NAME`` runs ``op`` and stores its result. Otherwise it only gives False."""
        if self.output.stored is None:
            return False
        text.describe(self.server.store_result(self.output.stored, op, *arguments, **options))
        return True

    def result(self, op: str, *arguments: Any, **options: Any) -> None:
        """Runs an op that gives one tensor, and sends that where ``-o`` says."""
        if not self.stores(op, *arguments, **options):
            self.output.tensors({"result": self.server.compute(op, *arguments, **options)})


def op_command(function: Callable[..., None]) -> click.Command:
    """``function`` takes a `Job`, and then its own arguments and options."""

    def run(server: Server, inputs: Inputs, output: Output, **own: Any) -> None:
        if output.stored is not None:
            server.require_store(create=True)
        function(job=Job(server, inputs, output), **own)

    vars(run)["__click_params__"] = vars(function).get("__click_params__", [])
    declare = click.command(function.__name__.replace("_", "-"), cls=Command, help=function.__doc__)
    return declare(output_flags(input_flags(server_flags(run))))
