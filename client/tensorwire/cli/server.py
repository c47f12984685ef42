"""Reaches the server that the options name, or opens an embedded client."""

import functools
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

import tensorwire
from tensorwire.arguments import Fields
from tensorwire.cli import progress
from tensorwire.cli.flags import Flag, flag_set
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.errors import FailedPreconditionError, NotFoundError
from tensorwire.paths import UserPath
from tensorwire.results import Array, StoredTensor

Tensor = Array | StoredTensor


@dataclass
class Server:
    """Connects on first use, so that a bad input is refused before any engine starts."""

    address: str | None
    tls: bool | None
    tls_ca: Path | None
    tls_client_cert: Path | None
    tls_client_key: Path | None
    timeout: float | None
    token_file: Path | None = None
    backend: str | None = None
    data_dir: Path | None = None
    _may_create: bool = False

    @property
    def is_embedded(self) -> bool:
        return self.address is None

    @functools.cached_property
    def client(self) -> "tensorwire.Client":
        context = click.get_current_context()
        if self.address is None:
            folder = self.data_dir
            if self._folder_is_absent():  # This command does without it, and must not make it.
                folder = None
                os.environ.pop("TENSORWIRE_DATA_DIR", None)
            return context.with_resource(tensorwire.embedded(backend=self.backend, data_dir=folder))
        for name in ("backend", "data_dir"):
            if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
                flag = name.replace("_", "-")
                raise CommandError(
                    f"--{flag} is for use without --server, not with the one at {self.address}"
                )
        return context.with_resource(self._remote_client(self.address))

    def _remote_client(self, address: str) -> "tensorwire.Client":
        from tensorwire.target import TokenInTheClearError

        token = None if self.token_file else os.environ.get("TENSORWIRE_TOKEN")
        tls = self.credentials()
        try:
            return tensorwire.Client(address, token=token, token_file=self.token_file, tls=tls)
        except TokenInTheClearError:
            raise CommandError(
                f"the token would travel in the clear to {quoted(address)}; pass --tls or "
                "--tls-ca, or --no-tls on a network that you trust"
            ) from None

    def credentials(self) -> "tensorwire.TLS | bool | None":
        files = self.tls_ca, self.tls_client_cert, self.tls_client_key
        return tensorwire.TLS(*files) if any(files) else self.tls

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Calls a method of the client, within ``--timeout``."""
        return getattr(self.client, method)(*arguments, timeout=self.timeout, **options)

    def compute(self, op: str, *arguments: Any, **options: Any) -> Any:
        """`call`, with a clock on the terminal."""
        with progress.bar(op):
            return self.call(op, *arguments, **options)

    def follow(self, op: str, *arguments: Any, **options: Any) -> Any:
        """`call` for an op that reports its progress, with a bar on the terminal."""
        with progress.bar(op) as report:
            return self.call(op, *arguments, progress=report, **options)

    def store_result(
        self, name: str, op: str, *arguments: Any, beside: Fields | None = None, **options: Any
    ) -> list[StoredTensor]:
        """One pipeline, so no result comes down, and several are stored all or none.

        The tensors ``beside`` are stored as further fields of the result.
        """
        pipeline = self.client.pipeline()
        result = getattr(pipeline, op)(*arguments, **options)
        outputs = {name: result}
        if isinstance(result, tuple) and hasattr(result, "_asdict"):
            fields = {**result._asdict(), **(beside or {})}
            outputs = {f"{name}.{field}": value for field, value in fields.items()}
        puts = [pipeline.put(*output) for output in outputs.items()]
        with progress.bar(op):
            stored: Any = pipeline.run(*puts, timeout=self.timeout)
        return list(stored) if len(puts) > 1 else [stored]

    def transfer(self, method: str, name: str, *arguments: Any, **options: Any) -> Any:
        """`call` for ``put``, ``append`` and ``get``, with a bar on the terminal."""
        with progress.bar(method, "B") as report:
            return self.call(method, name, *arguments, progress=report, **options)

    def require_store(self, *, create: bool = False) -> None:
        """Only a command that stores a tensor may ``create`` the data folder."""
        if not self.is_embedded:
            return
        if self.data_dir is None:
            raise CommandError(
                "stored tensors need a place that outlasts this command; "
                "pass --server ADDRESS or --data-dir FOLDER"
            )
        self._may_create |= create
        if self._folder_is_absent():
            raise CommandError(f"{self.data_dir}: no such data folder")

    def _folder_is_absent(self) -> bool:
        return not (self.data_dir is None or self._may_create or self.data_dir.exists())

    def stored(self, name: str) -> StoredTensor:
        self.require_store()
        try:
            tensor: StoredTensor = self.call("stat", name)
        except NotFoundError:
            raise CommandError(
                f"no stored tensor is named {quoted(name)}; see 'tensorwire list'"
            ) from None
        return tensor

    def values(self, tensor: Tensor) -> Array:
        """``tensor`` as an array here, which can be cut into blocks."""
        if isinstance(tensor, StoredTensor):
            fetched: Array = self.transfer("get", tensor.name)
            return fetched
        return tensor

    @contextmanager
    def reused(self, tensor: Tensor) -> Iterator[Tensor]:
        """An operand for many calls that together make one result.

        An embedded client stores it. A server is left alone: a killed command would leave the
        copy behind, and behind a load balancer only one replica would have it.
        """
        if isinstance(tensor, StoredTensor):
            yield tensor
            if self.stored(tensor.name).version != tensor.version:
                raise CommandError(
                    f"@{tensor.name} changed while it was in use; run the command again"
                )
            return
        if self.is_embedded:
            with suppress(FailedPreconditionError):  # With TENSORWIRE_READ_ONLY it stores nothing.
                name = f"operand-{secrets.token_hex(8)}"
                tensor = self.transfer("put", name, tensor, persistent=False)
        yield tensor


def _flag(name: str, text: str, **settings: Any) -> Flag:
    variable = f"TENSORWIRE_{name.upper().replace('-', '_')}"
    names = [f"--{name}", "address"] if name == "server" else [f"--{name}"]
    return Flag(names, envvar=variable, help=text, **settings)


_FILE = UserPath(path_type=Path)

_HEADING = "Server (each is also a variable, as in TENSORWIRE_SERVER)"
_CHANNEL = (
    Flag(
        ["--tls/--no-tls"],
        envvar="TENSORWIRE_TLS",
        default=None,
        help="Use TLS, and trust the system's authorities. Or let a token travel in the clear.",
    ),
    _flag("tls-ca", "Use TLS, and trust this authority.", type=_FILE),
    _flag("tls-client-cert", "This client's certificate.", type=_FILE),
    _flag("tls-client-key", "This client's key.", type=_FILE),
    _flag("timeout", "The deadline of each call.", type=float, metavar="SECONDS"),
)

server_flags = flag_set(
    _HEADING,
    "server",
    Server,
    _flag("server", "HOST:PORT or unix:PATH. By default, this process.", metavar="ADDRESS"),
    _flag("token-file", "Holds the token. Or set TENSORWIRE_TOKEN.", type=_FILE),
    *_CHANNEL,
    _flag("backend", "Without --server: auto, cuda, numba or numpy.", metavar="NAME"),
    _flag("data-dir", "Without --server: the folder of stored tensors.", type=_FILE),
)
probe_flags = flag_set(
    _HEADING,
    "server",
    Server,
    _flag("server", "HOST:PORT or unix:PATH.", metavar="ADDRESS"),
    *_CHANNEL,
)
