"""Who makes a call, and what their token allows."""

from dataclasses import dataclass

from tensorwire.errors import PermissionDeniedError


@dataclass(frozen=True)
class Caller:
    """By default anyone, as on a server without tokens."""

    # What the log calls the token.
    label: str | None = None
    may_write: bool = True
    prefix: str = ""

    def may_use(self, name: str) -> bool:
        return name.startswith(self.prefix)

    def check_name(self, name: str) -> None:
        if not self.may_use(name):
            raise PermissionDeniedError(
                f"the token may use only names that start with {self.prefix!r}, got {name!r:.150}"
            )

    def check_may_write(self) -> None:
        if not self.may_write:
            raise PermissionDeniedError("the token has the role 'read', and may not write")


ANYONE = Caller()
