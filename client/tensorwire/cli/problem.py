"""The error that the command line shows as one line."""

import reprlib
from collections.abc import Sequence


class CommandError(Exception):
    """The command cannot go on. The message says why, and what to do."""


def quoted(text: object) -> str:
    """A user's text for a message: cut short, with control characters escaped."""
    return reprlib.repr(text)


def printable(text: str) -> str:
    """``text`` with its control characters escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def listed(names: Sequence[str]) -> str:
    """The first of a file's ``names``, for a message."""
    return ", ".join(map(quoted, names[:12])) + ", ..." * (len(names) > 12)
