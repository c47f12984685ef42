"""Declares a command that reads tensors, calls a server and writes a result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click

from tensorwire.cli.flags import Command
from tensorwire.cli.inputs import Inputs, input_flags
from tensorwire.cli.outputs import Output, output_flags
from tensorwire.cli.server import Server, Tensor, server_flags


@dataclass(frozen=True)
class Job:
    server: Server
    inputs: Inputs
    output: Output

    def load(self, argument: str) -> Tensor:
        return self.inputs.load(self.server, argument)


def op_command(function: Callable[..., None]) -> click.Command:
    """``function`` takes a `Job`, and then its own arguments and options."""

    def run(server: Server, inputs: Inputs, output: Output, **own: Any) -> None:
        function(job=Job(server, inputs, output), **own)

    vars(run)["__click_params__"] = vars(function).get("__click_params__", [])
    declare = click.command(function.__name__.replace("_", "-"), cls=Command, help=function.__doc__)
    return declare(output_flags(input_flags(server_flags(run))))
