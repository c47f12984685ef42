"""The log: one line for each record, as text or JSON, whatever a client put in it."""

import json
import logging
import os
from datetime import UTC, datetime


class _Lines(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), super().format(record)
        if self._as_json:
            return json.dumps({"time": time, "level": level, "message": message})
        escaped = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
        return f"{time} {level} {escaped}"


def configure(log_format: str, level: str) -> None:
    """``level`` is for the server's own records. Other libraries log warnings and worse."""
    # gRPC's C core writes lines of its own form, one for each failed handshake among them.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(as_json=log_format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("tensorwire_server").setLevel(level.upper())
    logging.captureWarnings(True)
