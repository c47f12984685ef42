"""The ``token`` command, which needs no server."""

import hashlib
import secrets
import sys

import click

from tensorwire.cli.flags import Command
from tensorwire.cli.progress import say
from tensorwire.names import NAME, NAME_RULE


def _name(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    if text is not None and not NAME.fullmatch(text):
        raise click.BadParameter(f"{NAME_RULE}.")
    return text


@click.command(cls=Command)
@click.argument("label", callback=_name)
@click.option(
    "--role",
    type=click.Choice(["read", "write"]),
    required=True,
    help="read may run ops, search and download. write may also store and delete.",
)
@click.option("--prefix", callback=_name, help="Allow only the names that start with this.")
def token(label: str, role: str, prefix: str | None) -> None:
    """Make a token, and print its entry for the server's --tokens file.

    The token itself goes to standard error, and is in no file unless you put it there. LABEL is
    what the server's log calls it.

    \b
      tensorwire token search-team --role write --prefix search. >> tokens.toml
    """
    # With a fixed start it never looks like a flag, and a scan for secrets can find it.
    secret = f"tw_{secrets.token_hex(32)}"
    # The first newline ends a last line that an editor has left open.
    click.echo(f'\n["{label}"]' if "." in label else f"\n[{label}]")
    click.echo(f'sha256 = "{hashlib.sha256(secret.encode()).hexdigest()}"\nrole = "{role}"')
    if prefix:
        click.echo(f'prefix = "{prefix}"')
    if sys.stderr.isatty():
        say("this is the token, which cannot be shown again:")
    click.echo(secret, err=True)
