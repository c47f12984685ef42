"""The rule for names, which also makes them safe as file names and in logs."""

import re

from tensorwire.errors import InvalidArgumentError
from tensorwire.names import NAME, NAME_RULE

# The server keeps tensors of its own under names with a suffix, which no caller's name can have.
STORED_NAME = re.compile(f"{NAME.pattern}(@[a-z]+)?")


def check_name(name: str, of: str = "tensor") -> None:
    """For a name that a caller gave."""
    if not NAME.fullmatch(name):
        raise InvalidArgumentError(f"a {of}'s name {NAME_RULE}, got {name!r:.150}")


def is_internal(name: str) -> bool:
    """Such a tensor is neither listed nor sharded."""
    return "@" in name
