"""The rule for names, which also makes them safe as file names and in logs."""

from tensorwire.errors import InvalidArgumentError
from tensorwire.names import NAME, NAME_RULE


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise InvalidArgumentError(f"a tensor's name {NAME_RULE}, got {name!r:.150}")
