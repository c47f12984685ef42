"""The bearer tokens in force: the one that may do everything, and those of ``--tokens``."""

import hashlib
import logging
import re
import threading
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tensorwire.errors import UnauthenticatedError
from tensorwire.names import NAME, NAME_RULE
from tensorwire_server.core.caller import Caller
from tensorwire_server.settings import StartupError

log = logging.getLogger(__name__)

_UNRESTRICTED = Caller("(unrestricted)")


class Tokens:
    """Callers are found by digest, so the time that takes tells nothing about any token."""

    def __init__(self, unrestricted: str | None, file: Path | None) -> None:
        self._fixed = {_digest(unrestricted): _UNRESTRICTED} if unrestricted else {}
        self._file, self._callers = file, self._fixed
        # Each SIGHUP has a thread, and one that read an older file must not be the last to finish.
        self._reloading = threading.Lock()
        self._load()

    def caller(self, metadata: Iterable[tuple[str, Any]]) -> Caller:
        header = dict(metadata).get("authorization", "")
        if not header:
            raise UnauthenticatedError("this server needs a bearer token")
        scheme, _, token = header.partition(" ")
        caller = self._callers.get(_digest(token))
        if caller is None or scheme.lower() != "bearer":
            raise UnauthenticatedError("the token is wrong")
        return caller

    def reload(self) -> None:
        try:
            with self._reloading:
                self._load()
        except StartupError as error:
            log.error("%s; the old tokens stay in force", error)

    def _load(self) -> None:
        if self._file is None:
            return
        callers = dict(self._fixed)
        try:
            for label, entry in tomllib.loads(self._file.read_text("utf-8-sig", "replace")).items():
                digest, caller = _entry(label, entry)
                if (first := callers.setdefault(digest, caller)) is not caller:
                    raise ValueError(f"{label!r} has the same token as {first.label!r}")
        except (OSError, ValueError, RecursionError) as error:
            raise StartupError(f"cannot use the tokens in {self._file}: {error}") from None
        self._callers = callers  # Before the log says so.
        log.info("tokens in %s: %d", self._file, len(callers) - len(self._fixed))


def _entry(label: str, entry: Any) -> tuple[str, Caller]:
    """No error quotes a key or a value, which may be a token that was pasted there by mistake."""
    if not isinstance(entry, dict):
        raise ValueError("each token must be a table, under a line such as [search-team]")
    if entry.keys() - {"sha256", "role", "prefix"}:
        raise ValueError(f"{label!r} may have only the keys sha256, role and prefix")
    digest, role, prefix = entry.get("sha256"), entry.get("role"), entry.get("prefix")
    if not (isinstance(digest, str) and re.fullmatch(r"[0-9a-fA-F]{64}", digest)):
        raise ValueError(f"sha256 of {label!r} must be the token's SHA-256, as 64 hex digits")
    if digest.lower() == _digest(""):
        raise ValueError(f"sha256 of {label!r} is that of an empty token")
    if role not in ("read", "write"):
        raise ValueError(f'role of {label!r} must be "read" or "write"')
    if prefix is not None and not (isinstance(prefix, str) and NAME.fullmatch(prefix)):
        raise ValueError(f"prefix of {label!r} {NAME_RULE}")
    return digest.lower(), Caller(label, role == "write", prefix or "")


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
