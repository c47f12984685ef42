"""Lets concurrent calls share a pass: searches one over their corpus, and writes one commit.

There is no timer. A call that finds no pass running starts one at once, and those that arrive
during a pass go together in the next, which the first of them runs on its own thread.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from tensorwire.errors import TensorwireError
from tensorwire_server.core.cancellation import CallCancelledError
from tensorwire_server.core.context import Context
from tensorwire_server.ops.plan import Outputs, Sharing

# By this many, the pass is bound by arithmetic and not by memory, and more would only add delay.
MAX_CALLS_IN_A_PASS = 64


@dataclass(eq=False)
class _Pass:
    calls: "list[_WaitingCall]"
    ended: threading.Event = field(default_factory=threading.Event)


@dataclass(eq=False)
class _WaitingCall:
    ctx: Context
    sharing: Sharing[Any]
    # The pass that it was put in, if any yet.
    joined: _Pass | None = None
    outputs: Outputs | None = None
    # Whether it is to run that pass.
    leads: bool = False

    def may_go_on(self) -> bool:
        return self.leads or (self.joined is not None and self.joined.ended.is_set())


class SharedPasses:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # A key is here while a pass runs for it, with the calls that wait for the next.
        self._waiting: dict[Hashable, list[_WaitingCall]] = {}

    def run(
        self,
        key: Hashable,
        ctx: Context,
        sharing: Sharing[Any],
        run_alone: Callable[[], Outputs],
        run_together: Callable[[Callable[[Context], None]], None],
    ) -> tuple[Outputs, bool]:
        """The call's outputs, and whether they come from a shared pass, and so are on the host."""
        with self._lock:
            if (waiting := self._waiting.get(key)) is None:
                self._waiting[key] = []
            else:
                waiting.append(call := _WaitingCall(ctx, sharing))
        if waiting is None:
            try:
                return run_alone(), False
            finally:
                self._end_pass(key)
        try:
            self._wait(call, waiting)
            if call.joined is not None and call.leads:
                if len(calls := call.joined.calls) == 1:
                    return run_alone(), False
                # One call's refusal is not the others', so after one each runs alone.
                with contextlib.suppress(TensorwireError):
                    run_together(lambda ctx: _run_pass(ctx, calls))
        finally:
            if call.joined is not None and call.leads:
                self._end_pass(key)
                call.joined.ended.set()
                while call.joined.calls:  # Emptied, or the calls' arrays would be in a cycle.
                    call.joined.calls.pop().ctx.gate.cancellation.wake()
        ctx.check()
        return (run_alone(), False) if call.outputs is None else (call.outputs, True)

    def _wait(self, call: _WaitingCall, waiting: list[_WaitingCall]) -> None:
        """Until the call is to run its pass, or another has. A pass needs its calls' memory to
        the end, so one that is cancelled can leave only before it has joined one."""
        with call.ctx.unscheduled():
            try:
                call.ctx.gate.cancellation.wait_until(call.may_go_on)
            except BaseException as error:
                with self._lock:
                    if call.joined is None:
                        waiting.remove(call)
                        raise
                if not call.leads:
                    call.joined.ended.wait()
                if not isinstance(error, CallCancelledError):
                    raise

    def _end_pass(self, key: Hashable) -> None:
        """Puts the calls that have come meanwhile in the next, and wakes the first to run it."""
        with self._lock:
            if not (waiting := self._waiting[key]):
                del self._waiting[key]
                return
            shared, waiting[:MAX_CALLS_IN_A_PASS] = _Pass(waiting[:MAX_CALLS_IN_A_PASS]), []
            for call in shared.calls:
                call.joined = shared
            shared.calls[0].leads = True
            shared.calls[0].ctx.gate.cancellation.wake()


def _run_pass(ctx: Context, calls: list[_WaitingCall]) -> None:
    gate, own = ctx.gate, ctx.gate.calls
    gate.calls = [call.ctx.gate.cancellation for call in calls]
    try:
        members = [(call.sharing.member, call.ctx) for call in calls]
        for call, outputs in zip(calls, calls[0].sharing.run(ctx, members), strict=True):
            call.outputs = outputs
    finally:
        gate.calls = own
