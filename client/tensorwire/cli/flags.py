"""Options that several commands share. Each set reaches its command as one argument."""

import functools
from collections.abc import Callable
from typing import Any, get_args

import click

from tensorwire.arguments import WIRE_TYPES
from tensorwire.options import Metric

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class Flag(click.Option):
    """An option that ``--help`` lists under its set's heading."""

    heading = "Options"


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {Flag.heading: []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "heading", Flag.heading), []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def flag_set(heading: str, argument: str, build: Callable[..., Any], *flags: Flag) -> Decorator:
    """Adds ``flags`` to a command, which gets ``build(**their values)`` as ``argument``."""
    for flag in flags:
        flag.heading = heading

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def gathered(**values: Any) -> Any:
            built = build(**{str(flag.name): values.pop(str(flag.name)) for flag in flags})
            return command(**values, **{argument: built})

        earlier = vars(command).get("__click_params__", [])
        vars(gathered)["__click_params__"] = [*earlier, *flags[::-1]]
        return gathered

    return decorate


def dtype_option(text: str) -> Decorator:
    return click.option("--dtype", type=click.Choice(WIRE_TYPES), metavar="TYPE", help=text)


persistent_option = click.option(
    "--persistent/--no-persistent",
    default=None,
    help="Whether it survives a restart. A new name does, if the server has a data folder.",
)
measure_flags = flag_set(
    Flag.heading,
    "measure",
    dict,
    Flag(
        ["--metric"],
        type=click.Choice(get_args(Metric)),
        default="minkowski",
        metavar="NAME",
        help=f"One of {', '.join(get_args(Metric))}. The default is the first, with p = 2.",
    ),
    Flag(["-p"], type=float, metavar="P", help="The order of the minkowski norm, from 0 to inf."),
)
