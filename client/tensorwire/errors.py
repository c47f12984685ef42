"""The errors that the server reports and the client raises: one class per gRPC status code."""

from enum import StrEnum
from typing import ClassVar


class Reason(StrEnum):
    """Why a call failed, for programs. It travels in the trailer ``tensorwire-reason``."""

    INVALID_ARGUMENT = "INVALID_ARGUMENT"
    MALFORMED_REQUEST = "MALFORMED_REQUEST"
    UNKNOWN_FIELD = "UNKNOWN_FIELD"
    TENSOR_NOT_FOUND = "TENSOR_NOT_FOUND"
    FAILED_PRECONDITION = "FAILED_PRECONDITION"
    VERSION_MISMATCH = "VERSION_MISMATCH"
    READ_ONLY = "READ_ONLY"
    LOCK_LOST = "LOCK_LOST"
    DAMAGED_FILE = "DAMAGED_FILE"
    REQUEST_TOO_LARGE = "REQUEST_TOO_LARGE"
    RESULT_TOO_LARGE = "RESULT_TOO_LARGE"
    MEMORY_LIMIT = "MEMORY_LIMIT"
    DISK_FULL = "DISK_FULL"
    SERVER_BUSY = "SERVER_BUSY"
    REPLICA_STALE = "REPLICA_STALE"
    UNAVAILABLE = "UNAVAILABLE"
    DEADLINE_EXCEEDED = "DEADLINE_EXCEEDED"
    STREAM_STALLED = "STREAM_STALLED"
    UNAUTHENTICATED = "UNAUTHENTICATED"
    PERMISSION_DENIED = "PERMISSION_DENIED"
    INTERNAL = "INTERNAL"


class TensorwireError(Exception):
    """The base of every error that a call can raise.

    ``code`` names the gRPC status. ``reason`` is a `Reason`, or a word from a newer server.
    """

    code: ClassVar[str] = "UNKNOWN"
    default_reason: ClassVar[Reason] = Reason.INTERNAL

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason: str = reason or self.default_reason


class InvalidArgumentError(TensorwireError, ValueError):
    """The request is wrong whatever the state of the server."""

    code = "INVALID_ARGUMENT"
    default_reason = Reason.INVALID_ARGUMENT


class NotFoundError(TensorwireError):
    """No stored tensor has that name."""

    code = "NOT_FOUND"
    default_reason = Reason.TENSOR_NOT_FOUND


class FailedPreconditionError(TensorwireError):
    """The state of the server or of a stored tensor rules the request out."""

    code = "FAILED_PRECONDITION"
    default_reason = Reason.FAILED_PRECONDITION


class ResourceExhaustedError(TensorwireError):
    """The request needs more memory or disk than the server can give it."""

    code = "RESOURCE_EXHAUSTED"
    default_reason = Reason.MEMORY_LIMIT


class UnavailableError(TensorwireError):
    """The server is unreachable, busy or stopping. The same call may succeed later."""

    code = "UNAVAILABLE"
    default_reason = Reason.UNAVAILABLE


class DeadlineExceededError(TensorwireError):
    """The call ran out of time, or its stream stalled."""

    code = "DEADLINE_EXCEEDED"
    default_reason = Reason.DEADLINE_EXCEEDED


class UnauthenticatedError(TensorwireError):
    """The token is missing or wrong."""

    code = "UNAUTHENTICATED"
    default_reason = Reason.UNAUTHENTICATED


class PermissionDeniedError(TensorwireError):
    """The token's role or prefix does not allow the call."""

    code = "PERMISSION_DENIED"
    default_reason = Reason.PERMISSION_DENIED


class InternalError(TensorwireError):
    """A fault in the server. Its log has the details."""

    code = "INTERNAL"
