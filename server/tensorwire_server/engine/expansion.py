"""Rewrites what a call asks of the store as plain steps, which know only their operands.

Their plans are in `reads`, and those of a collection's calls in its own folder.
"""

from types import SimpleNamespace

from tensorwire import __version__
from tensorwire.call import Arguments, Call, Step, Stored, as_arguments
from tensorwire.errors import TensorwireError
from tensorwire.results import ServerInfo
from tensorwire_server.collection import names as collections
from tensorwire_server.collection.compactor import Compactor
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.caller import Caller
from tensorwire_server.engine.planner import name_step
from tensorwire_server.store.snapshot import Snapshot

LISTINGS = ("get_server_info", "list_tensors", "list_collections")
EXPANDED = {*LISTINGS, *collections.CALLS, "get", "stat"}


def expand(
    call: Call, snapshot: Snapshot, caller: Caller, backend: Backend, compactor: Compactor
) -> Call:
    """The same call, if it has only ops and writes. Whatever it looks up goes in as an input."""
    if call.name in collections.CALLS:
        from tensorwire_server.collection import steps  # With it comes Arrow, which is slow.

        return steps.expand(call, snapshot, compactor)
    if call.name in LISTINGS:
        return Call.of("stat", {"outputs": _listing(call.name, compactor, caller, backend)})
    if call.name != "pipeline" and call.name not in EXPANDED:
        return call
    plain, inputs = list(call.steps), call.inputs.copy()
    for number, (op, arguments) in enumerate(plain):
        if op in ("get", "stat"):
            others = dict(arguments)
            name = others.pop("name")
            try:
                version = snapshot.get(name)
            except TensorwireError as error:
                name_step(error, number if call.name == "pipeline" else None, op)
                raise
            found = Stored(name) if op == "get" else SimpleNamespace(stored=version.describe())
            looked_up = as_arguments({"tensor" if op == "get" else "outputs": found}, inputs)
            # By itself, a `get` is sent straight from the store's memory or file.
            op = "download" if call.name == "get" else op
            plain[number] = Step(op, Arguments((*looked_up, *others.items())))
    return Call(call.name, tuple(plain), inputs, call.wanted, call.owns_arrays)


def _listing(name: str, compactor: Compactor, caller: Caller, backend: Backend) -> SimpleNamespace:
    store = compactor.store
    if store.follower and name.startswith("list_"):
        store.follower.check_current(None)
    if name == "list_tensors":
        return SimpleNamespace(tensors=[t for t in store.describe_all() if caller.may_use(t.name)])
    if name == "list_collections":
        states = sorted(compactor.states(), key=lambda state: state.name)
        return SimpleNamespace(collections=[s.describe() for s in states if caller.may_use(s.name)])
    limit, used = sum(b.limit for b in store.budgets), sum(b.used for b in store.budgets)
    info = ServerInfo(__version__, backend.name, backend.device, limit, used, backend.gpu_failure)
    return SimpleNamespace(info=info)
