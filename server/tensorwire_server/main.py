"""The ``tensorwire-server`` command."""

import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tensorwire import __version__
from tensorwire.paths import UserPath
from tensorwire_server import logs
from tensorwire_server.settings import Settings, StartupError

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", str(text).strip().lower())
    nbytes = float(match[1]) * _UNITS.get(match[2], 0) if match else 0
    if not 1 <= nbytes < 2**62:
        raise click.BadParameter(f"must be a size such as 512MiB or 2GB, got {text!r}")
    return int(nbytes)


def message_size(text: str) -> int:
    """Protobuf ends at 2 GiB."""
    return min(size(text), 2**31 - 1)


def seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise click.BadParameter(f"must be 0 or more seconds, got {text!r}")
    return float(text)


def _option(flags: str, text: str, **details: Any) -> Callable[[Any], Any]:
    variable = "TENSORWIRE_" + flags.split("/")[0].removeprefix("--").replace("-", "_").upper()
    return click.option(flags, help=text, envvar=variable, show_envvar=True, **details)


_FILE = UserPath(exists=True, dir_okay=False, path_type=Path)
_COUNT = click.IntRange(min=1)


@click.command(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@_option("--listen", "host:port or unix:path. Port 0 picks one.", default="127.0.0.1:50051")
@_option(
    "--backend",
    "auto takes the fastest that works.",
    default="auto",
    type=click.Choice(["auto", "cuda", "numba", "numpy"]),
)
@_option("--threads", "CPU threads for kernels. By default, all allowed.", type=_COUNT)
@_option("--warm/--no-warm", "Compile every kernel before health turns to SERVING.")
@_option("--memory-limit", "Such as 2GiB. By default 80% of the container's.", type=size)
@_option("--device-memory-limit", "The same for a GPU. By default 80% of it.", type=size)
@_option("--max-message-size", "For an op's own RPC, each way.", default="4MiB", type=message_size)
@_option("--max-calls", "Open calls, past which more are refused.", default=256, type=_COUNT)
@_option("--max-queue", "Calls that may wait for memory.", default=64, type=click.IntRange(min=0))
@_option(
    "--stall-timeout",
    "Seconds that a stream may make no progress. 0 is no limit.",
    default=30,
    type=seconds,
)
@_option("--grace-period", "Seconds for calls to finish after SIGTERM.", default=25, type=seconds)
@_option(
    "--data-dir",
    "The folder of persistent tensors.",
    type=UserPath(file_okay=False, path_type=Path),
)
@_option("--max-tensors", "The most tensors that may be stored.", default=10_000, type=_COUNT)
@_option("--cluster", "tcp://host:port of a Dask scheduler, to search persistent matrices there.")
@_option("--read-only/--no-read-only", "Refuse writes, and share the folder with other servers.")
@_option("--follow/--no-follow", "With --read-only, show the writer's commits as they come.")
@_option(
    "--max-lag",
    "Seconds behind the writer, past which a replica refuses stale reads. 0 is no limit.",
    default=30,
    type=seconds,
)
@_option(
    "--purge-after",
    "Seconds within which a collection's deleted rows leave the disk.",
    default=3600,
    type=seconds,
)
@_option(
    "--token-file", "Holds the token that clients must send. Or set TENSORWIRE_TOKEN.", type=_FILE
)
@_option("--tokens", "More tokens, with roles, as TOML. SIGHUP reads it again.", type=_FILE)
@_option("--tls-cert", "The server's certificate chain, as PEM.", type=_FILE)
@_option("--tls-key", "Its private key, as PEM.", type=_FILE)
@_option("--tls-client-ca", "Require client certificates signed by this authority.", type=_FILE)
@_option("--allow-anonymous/--no-allow-anonymous", "Serve anyone, also beyond loopback.")
@_option("--health-listen", "host:port of a plaintext health service, for probes.")
@_option("--metrics-listen", "host:port of the Prometheus metrics.")
@_option(
    "--log-format",
    "Of the lines on standard error.",
    default="text",
    type=click.Choice(["text", "json"]),
)
@_option(
    "--log-level",
    "debug adds a line for each call.",
    default="info",
    type=click.Choice(["debug", "info", "warning", "error"]),
)
@click.option(
    "--check",
    is_flag=True,
    help="Serve nothing: run every op against NumPy, and exit with 1 if any differs.",
)
@click.option("--parent", type=int, hidden=True)
@click.version_option(__version__)
def main(
    log_format: str, log_level: str, token_file: Path | None, check: bool, **settings: Any
) -> None:
    """Serves tensor ops and exact search over gRPC."""
    logs.configure(log_format, log_level)
    from tensorwire_server.rpc.server import serve  # Not for --help to wait on.

    try:
        if check:
            sys.exit(_check(settings["backend"], settings["threads"]))
        status = serve(Settings(token=_token(token_file), **settings))
    except StartupError as error:
        raise click.ClickException(str(error)) from None
    # Python's own exit aborts if a daemon thread is in Arrow, and a replica's may be for minutes.
    os._exit(status)


def _check(name: str, threads: int | None) -> int:
    from tensorwire_server.backends.cpu import machine
    from tensorwire_server.engine import check, selection

    backend = selection.select(name, threads or machine.cpu_count())
    if backend.gpu_failure:
        click.echo(f"GPU: FAILED: {backend.gpu_failure}")
    return int(not check.check(backend, click.echo) or bool(backend.gpu_failure))


def _token(file: Path | None) -> str | None:
    """There is no flag for the token itself, since any user can read a command line."""
    text = file.read_text("utf-8-sig", "replace") if file else os.environ.get("TENSORWIRE_TOKEN")
    if not file and not text:
        return None
    token = (text or "").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise StartupError(f"{file or 'TENSORWIRE_TOKEN'} must hold one line of printable ASCII")
    return token
