"""The server's settings. `main` gives each a flag, a variable and its help."""

from dataclasses import dataclass, field
from pathlib import Path

# The share of the container's or the device's memory that the budget covers by default. The rest
# is for the interpreter, the compilers and gRPC's buffers.
DEFAULT_MEMORY_SHARE = 0.8


class StartupError(Exception):
    """The server cannot start as it is set up. The message says why, and what to do."""


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """Those that mean something without a network."""

    backend: str = "auto"
    threads: int | None = None
    warm: bool = False
    memory_limit: int | None = None
    device_memory_limit: int | None = None
    max_queue: int = 64
    data_dir: Path | None = None
    read_only: bool = False
    follow: bool = False
    max_lag: float = 30.0
    purge_after: float = 3600.0
    max_tensors: int = 10_000
    cluster: str | None = None


@dataclass(frozen=True, kw_only=True)
class Settings(EngineSettings):
    listen: str
    max_message_size: int
    max_calls: int
    stall_timeout: float
    grace_period: float
    token: str | None = field(repr=False)
    tokens: Path | None
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    allow_anonymous: bool
    health_listen: str | None
    metrics_listen: str | None
    # The process whose private server this is.
    parent: int | None
