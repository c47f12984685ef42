"""Turns gRPC's failures into typed errors."""

from typing import Any

from tensorwire import errors
from tensorwire.errors import InvalidArgumentError, TensorwireError, UnavailableError
from tensorwire.wire.schema import REASON_TRAILER

# Every other status is an `InternalError`. Today's server sends none from CANCELLED on.
_BY_CODE: dict[str, type[TensorwireError]] = {
    **{error.code: error for error in TensorwireError.__subclasses__()},
    "CANCELLED": UnavailableError,
    "OUT_OF_RANGE": InvalidArgumentError,
    **dict.fromkeys(
        ("ABORTED", "ALREADY_EXISTS", "DATA_LOSS", "UNIMPLEMENTED"), errors.FailedPreconditionError
    ),
}
# Without a reason, a status comes from gRPC or a proxy and not from the server.
_FROM_TRANSPORT = _BY_CODE | {"INTERNAL": UnavailableError}
# gRPC keeps a deadline in whole milliseconds, on a clock of its own.
_CLOCK_SLACK = 0.002


def typed_error(failure: Any, op: str, address: str, seconds_left: float | None) -> TensorwireError:
    """The error for a ``grpc.RpcError``."""
    code, details = failure.code().name, failure.details()
    reason = dict(tuple(failure.trailing_metadata() or ())).get(REASON_TRAILER)
    if reason is not None:
        return _BY_CODE.get(code, errors.InternalError)(details, reason)
    expired = seconds_left is not None and seconds_left < _CLOCK_SLACK
    if expired and code in ("INTERNAL", "CANCELLED"):
        # A deadline also breaks the stream, and gRPC may report that first.
        code, details = "DEADLINE_EXCEEDED", "Deadline Exceeded"
    kind = _FROM_TRANSPORT.get(code, errors.InternalError)
    return kind(f"{op}: no answer from the server at {address}: {details}")
