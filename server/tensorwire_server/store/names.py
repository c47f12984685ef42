"""The rule for names, which also makes them safe as file names and in logs."""

import re

from tensorwire.errors import InvalidArgumentError

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
NAME_RULE = "must be 1 to 128 of A-Z a-z 0-9 . _ - and start with a letter or digit"


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise InvalidArgumentError(f"a tensor's name {NAME_RULE}, got {name!r:.150}")
