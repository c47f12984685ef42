"""The error that the command line shows as one line."""

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class CommandError(Exception):
    """The command cannot go on. The message says why, and what to do."""


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Puts the input's name before the message of an error."""
    try:
        yield
    except CommandError as error:
        raise CommandError(f"{source}: {error}") from None


def quoted(text: object) -> str:
    """A user's text for a message: cut short, with control characters escaped."""
    return reprlib.repr(text)


def printable(text: str) -> str:
    """``text`` with its control characters escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def listed(names: Sequence[str]) -> str:
    """The first of a file's ``names``, for a message."""
    return ", ".join(map(quoted, names[:12])) + ", ..." * (len(names) > 12)
