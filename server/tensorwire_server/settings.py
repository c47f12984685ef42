"""The server's settings. `main` gives each a flag, a variable and its help."""

from dataclasses import dataclass, field
from pathlib import Path

# The share of the container's or the device's memory that the budget covers by default. The rest
# is for the interpreter, the compilers and gRPC's buffers.
DEFAULT_MEMORY_SHARE = 0.8


class StartupError(Exception):
    """The server cannot start as it is set up. The message says why, and what to do."""


@dataclass(frozen=True)
class Settings:
    listen: str
    backend: str
    threads: int | None
    warm: bool
    memory_limit: int | None
    device_memory_limit: int | None
    max_message_size: int
    max_calls: int
    max_queue: int
    stall_timeout: float
    grace_period: float
    data_dir: Path | None
    read_only: bool
    follow: bool
    max_tensors: int
    token: str | None = field(repr=False)
    tokens: Path | None
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    allow_anonymous: bool
    health_listen: str | None
    metrics_listen: str | None
    cluster: str | None
    # The process whose private server this is.
    parent: int | None
