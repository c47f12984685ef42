"""The servers that a client calls and the credentials that it shows them, as its user gave them."""

import os
from collections.abc import Sequence
from typing import Any

from tensorwire.channels import TLS, addresses, credentials, is_local
from tensorwire.errors import InvalidArgumentError
from tensorwire.paths import user_path


class TokenInTheClearError(InvalidArgumentError):
    """It has a class of its own, so that the command line can advise its flags instead."""


class Target:
    """A client's arguments, checked. It reads their files, and makes no connection."""

    def __init__(
        self,
        address: str | Sequence[str],
        token: str | None,
        token_file: str | os.PathLike[str] | None,
        token_env: str | None,
        tls: TLS | bool | None,
    ) -> None:
        self.addresses = addresses(address)
        self.credentials = credentials(tls)
        self.metadata = _authorization(_token(token, token_file, token_env))
        remote = [each for each in self.addresses if not is_local(each)]
        if self.metadata and remote and tls is None:
            raise TokenInTheClearError(
                f"the token would travel in the clear to {remote[0]!r:.200}; pass tls=True or a "
                "tensorwire.TLS, or tls=False on a network that you trust"
            )
        self._has_literal_token = bool(self.metadata) and token is not None
        # Another process may have another working folder.
        self._arguments = {
            "address": self.addresses,
            "token_file": token_file and str(user_path(token_file).absolute()),
            "token_env": token_env,
            "tls": tls.with_absolute_paths() if isinstance(tls, TLS) else tls,
        }

    def arguments_to_pickle(self) -> dict[str, Any]:
        if self._has_literal_token:
            raise TypeError(
                "cannot pickle a client that was given token=, since the pickle would hold the "
                "secret; give it token_file= or token_env= instead"
            )
        return self._arguments


def _token(token: object, file: object, variable: object) -> str:
    given = {"token": token, "token_file": file, "token_env": variable}
    match [(name, value) for name, value in given.items() if value is not None]:
        case []:
            return ""
        case [("token", str(text))]:
            return text
        case [("token_file", str() | os.PathLike() as place)]:
            text = user_path(place).read_text("utf-8-sig", errors="replace")
            origin = f"the file {os.fspath(place)!r:.200}"
        case [("token_env", str(name))]:
            text, origin = os.environ.get(name, ""), f"the variable {name!r:.200}"
        case [(name, value)]:
            raise InvalidArgumentError(f"{name} must be text, got {type(value).__name__}")
        case _:
            raise InvalidArgumentError("give only one of token, token_file and token_env")
    if not text.strip():
        raise InvalidArgumentError(f"there is no token in {origin}")
    return text


def _authorization(token: str) -> tuple[tuple[str, str], ...]:
    """The metadata that carries ``token``, less the newline that it had in its file."""
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidArgumentError("token must be printable ASCII")
    return (("authorization", f"Bearer {token}"),) if token else ()
