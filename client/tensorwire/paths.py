"""Paths that users give where no shell expands them: in Python, in variables, and after ``=``."""

import os
from pathlib import Path
from typing import Any

import click


def user_path(given: str | bytes | os.PathLike[str]) -> Path:
    """``given`` with a leading ``~`` as the home folder."""
    # Path.expanduser would raise for a name like ~draft.csv, which is no user's home.
    path = Path(os.path.expanduser(os.fsdecode(given)))  # noqa: PTH111
    # Path drops the dot of ./~/x, and whoever got the path next would expand it.
    return path.absolute() if path.parts[:1] == ("~",) else path


def user_address(address: str) -> str:
    """``address``, with `user_path` applied to the path of a Unix socket."""
    return f"unix:{user_path(address[5:])}" if address.startswith("unix:~") else address


class UserPath(click.Path):
    """The type of an option that is a `user_path`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(user_path(value), param, ctx)
