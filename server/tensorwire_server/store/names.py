"""The rule for names, which also makes them safe as file names and in logs."""

import re

from tensorwire.errors import InvalidArgumentError
from tensorwire.names import NAME, NAME_RULE

# A collection is stored as two tensors. Their names end so, and no caller's can.
VECTORS, LOG = "@vectors", "@log"
STORED_NAME = re.compile(f"{NAME.pattern}({VECTORS}|{LOG})?")


def check_name(name: str, of: str = "tensor") -> None:
    """For a name that a caller gave."""
    if not NAME.fullmatch(name):
        raise InvalidArgumentError(f"a {of}'s name {NAME_RULE}, got {name!r:.150}")


def public(name: str) -> str:
    """The name that callers know it by: a tensor's own, or that of its collection."""
    return name.partition("@")[0]


def is_of_collection(name: str) -> bool:
    return "@" in name
