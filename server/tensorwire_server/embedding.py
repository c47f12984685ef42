"""The transport of `tensorwire.embedded`: an engine that is a guest in its caller's process."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, which are slow.
import ctypes
import dataclasses
import os
import threading
import time
import traceback
import weakref
from _signal import SIGINT, default_int_handler
from typing import Any, cast

import click

from tensorwire.arguments import OnDevice
from tensorwire.call import Call, Result
from tensorwire.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
)
from tensorwire.options import Progress, check_progress
from tensorwire.retries import Attempts, check_timeout
from tensorwire_server.assembly import assemble
from tensorwire_server.backends.cuda.backend import CudaBackend
from tensorwire_server.core import blas
from tensorwire_server.core.cancellation import CallCancelledError, Cancellation
from tensorwire_server.core.progress import watched
from tensorwire_server.engine import device_calls, selection
from tensorwire_server.engine.engine import Engine, public_error
from tensorwire_server.main import main
from tensorwire_server.settings import EngineSettings, StartupError

# Of the machine's memory, by default. The rest is left to the program.
MEMORY_SHARE = 0.5
# Python's `signal` also replaces a handler that a library such as Polars has set from C, so what
# the system had is saved and put back. The call keeps the GIL, and the buffer fits any platform's.
_sigaction, _SIGACTION_BYTES = ctypes.PyDLL(None).sigaction, 256
_ENGINE_SETTINGS = [field.name for field in dataclasses.fields(EngineSettings)]
# They are checked and then have no effect, so that one set of settings serves `local` too.
_SERVER_SETTINGS = (
    *("max_message_size", "max_calls", "stall_timeout", "grace_period"),
    *("log_format", "log_level"),
)


class Embedded:
    """Runs each call on the thread that makes it. Any number of threads may."""

    def __init__(self, flags: list[str]) -> None:
        self._engine = _open(flags)
        backend = self._engine.backend
        # The GPU whose arrays it reads where they are, if any.
        self.device = backend.dlpack_device if isinstance(backend, CudaBackend) else None
        self._pid, self._main_thread = os.getpid(), threading.main_thread().ident
        # The calls in the engine, each with its thread.
        self._calls: dict[Cancellation, int] = {}
        # The one that Ctrl-C cancels.
        self._on_main_thread = Cancellation()
        self._outer_handler = ctypes.create_string_buffer(_SIGACTION_BYTES)
        self._closed = False
        self._releasing, self._released = threading.Lock(), threading.Event()
        # Like a file, it is also closed once nothing refers to it, and when Python exits.
        self._unreferenced = weakref.finalize(
            self, _close_unreferenced, self._engine, self._pid, self._calls
        )

    def run(self, call: Call, timeout: float | None, progress: Progress | None = None) -> Result:
        if timeout is not None:
            check_timeout(call.label, timeout)
            timeout = float(timeout)
        # Here, since libraries have a current stream for each thread. `_attempt` refuses the rest.
        is_open = self.device and not self._closed and os.getpid() == self._pid
        if is_open and OnDevice in map(type, call.inputs):
            call = device_calls.adopted(call, cast(CudaBackend, self._engine.backend))
        if progress is not None:
            return self._run_with_progress(call, Cancellation(timeout), progress)
        return self._run(call, Cancellation(timeout))

    def close(self) -> None:
        if os.getpid() != self._pid:  # The engine is the parent's.
            return
        self._closed = True
        calls = self._calls.copy()
        for cancellation in calls:
            cancellation.cancel()
        self._release_if_idle()
        # A signal handler cannot wait for the call that it has interrupted.
        if threading.get_ident() not in calls.values():
            self._released.wait()

    def arguments_to_pickle(self) -> dict[str, Any]:
        raise TypeError(
            "cannot pickle an embedded client, whose data is in this process; open one in each "
            "process, or share a server through tensorwire.local() or tensorwire.Client"
        )

    def _run(self, call: Call, cancellation: Cancellation) -> Result:
        try:
            return self._attempt(call, cancellation)
        except UnavailableError as error:
            if call.writes:
                raise
            return self._retry(call, cancellation, error)

    def _attempt(self, call: Call, cancellation: Cancellation) -> Result:
        """A KeyboardInterrupt at any line of the engine could leave a lock held, or half a commit.

        So for the length of the call, Ctrl-C only cancels it, and is raised here afterwards.
        """
        if os.getpid() != self._pid:
            raise FailedPreconditionError(
                f"{call.label}: this embedded client was opened before a fork, and belongs to the "
                "parent process; call tensorwire.embedded() again in the child"
            )
        thread = threading.get_ident()
        on_main = thread == self._main_thread
        defers_ctrl_c = on_main and _signal.getsignal(SIGINT) is default_int_handler
        try:
            if defers_ctrl_c:
                self._on_main_thread = cancellation
                _sigaction(SIGINT, None, self._outer_handler)
                _signal.signal(SIGINT, self._interrupt)
            self._calls[cancellation] = thread
            if self._closed:
                raise CallCancelledError
            if type(call) is device_calls.DeviceCall:
                return call.run(self._engine, cancellation)
            return self._engine.run(call, cancellation)
        except Exception as cause:
            traceback.clear_frames(cause.__traceback__)  # They hold the call's arrays.
            raise self._error(call, cause) from None
        finally:
            self._calls.pop(cancellation, None)
            if self._closed:
                self._release_if_idle()
            if defers_ctrl_c:
                # If Python's handler is back already, `_interrupt` has run.
                interrupted = _signal.signal(SIGINT, default_int_handler) is default_int_handler
                _sigaction(SIGINT, self._outer_handler, None)
                if interrupted:
                    raise KeyboardInterrupt from None

    def _retry(self, call: Call, cancellation: Cancellation, error: UnavailableError) -> Result:
        """A read waits for an engine that is busy, as it would for a server."""
        attempts = Attempts(call.label, max(cancellation.deadline - time.monotonic(), 0), 1)
        while (pause := attempts.pause_after(error)) is not None:
            time.sleep(pause)
            try:
                return self._attempt(call, cancellation)
            except UnavailableError as again:
                error = again
        raise error

    def _interrupt(self, *_: object) -> None:
        """It puts Python's handler back, so that a second Ctrl-C does not wait."""
        _signal.signal(SIGINT, default_int_handler)
        self._on_main_thread.cancel()

    def _error(self, call: Call, cause: Exception) -> Exception:
        if not isinstance(cause, CallCancelledError):
            return public_error(call.name, cause)
        if self._closed:
            return FailedPreconditionError(f"{call.label}: the client is closed")
        return DeadlineExceededError(f"{call.label}: the deadline passed")

    def _run_with_progress(
        self, call: Call, cancellation: Cancellation, progress: Progress
    ) -> Result:
        """All bytes move at once. As in an upload, a callback that raises stops the write."""
        check_progress(call.name, progress)
        if call.writes:
            total = sum(getattr(value, "nbytes", 0) for value in call.inputs)
            progress(total, total)
            return self._run(call, cancellation)
        if call.name == "get":
            result = self._run(call, cancellation)
            progress(total := result[0]["tensor"].nbytes, total)
            return result
        # The callback runs outside the engine, so it may take its time, or make calls itself.
        reports = watched(lambda: self._run(call, cancellation), cancellation, progress)
        try:
            while True:
                next(reports)
        except StopIteration as ended:
            return cast(Result, ended.value)
        finally:
            reports.close()

    def _release_if_idle(self) -> None:
        """Whoever is last out closes the engine."""
        if not self._calls and self._releasing.acquire(blocking=False):
            try:
                self._unreferenced.detach()
                self._engine.close()
            finally:
                self._released.set()


def _close_unreferenced(engine: Engine, pid: int, calls: dict[Cancellation, int]) -> None:
    if os.getpid() != pid:
        return
    if threading.current_thread().name.startswith("tensorwire-"):
        # The garbage collector runs on any thread, and one of the engine's cannot wait for itself.
        threading.Thread(target=engine.close).start()
    elif not calls:  # When Python exits, a daemon thread may still be in one.
        engine.close()


def _open(flags: list[str]) -> Engine:
    """From the server's flags and variables, which are checked as the server checks them."""
    taken = [each for each in main.params if each.name in (*_ENGINE_SETTINGS, *_SERVER_SETTINGS)]
    command = click.Command("embedded", params=taken, add_help_option=False)
    try:
        given = command.make_context("embedded", flags).params
    except click.UsageError as error:
        raise InvalidArgumentError(f"embedded: {error.format_message()}") from None
    blas.share_the_process()
    settings = EngineSettings(**{name: given[name] for name in _ENGINE_SETTINGS})
    try:
        engine = assemble(settings, MEMORY_SHARE)
    except StartupError as error:
        raise UnavailableError(f"embedded: {error}") from None
    try:
        if settings.warm:
            selection.warm(engine.backend, lambda: False)
    except BaseException:
        engine.close()
        raise
    return engine
