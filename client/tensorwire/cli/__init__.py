"""The ``tensorwire`` command."""

from tensorwire.cli.app import main

__all__ = ["main"]
