"""Holds the names in a call to the rule for names and to the caller's role and prefix."""

import logging

from tensorwire.call import WRITES, Arguments, Call, Input, Stored
from tensorwire.errors import TensorwireError
from tensorwire_server.collection import names as collections
from tensorwire_server.core.caller import Caller
from tensorwire_server.engine import expansion
from tensorwire_server.engine.planner import name_step, references
from tensorwire_server.store.names import check_name

log = logging.getLogger(__name__)

_OF_THE_STORE = {*WRITES, *expansion.EXPANDED}
_DELETES = ("delete", "delete_collection", "delete_rows", "drop_field")
# These delete only if they have this argument.
_MAY_DELETE = {"upsert_rows": "replace_where", "rename_collection": "replace"}


def check(call: Call, caller: Caller) -> bool:
    """Tells whether the call uses the store at all.

    It comes before any look at the store, so a refusal does not tell whether a name exists.
    """
    uses_store = False
    for number, (op, arguments) in enumerate(call.steps):
        if op not in _OF_THE_STORE:
            continue
        uses_store = True
        try:
            if op in WRITES:
                caller.check_may_write()
            if op not in expansion.LISTINGS:
                kind = "collection" if op in collections.CALLS else "tensor"
                for name in _names(op, arguments):
                    check_name(name, of=kind)
                    caller.check_name(name)
        except TensorwireError as error:
            name_step(error, number if call.name == "pipeline" else None, op)
            raise
    for slot, value in enumerate(call.inputs):
        if type(value) is Stored:
            uses_store = True
            try:
                check_name(value.name)
                caller.check_name(value.name)
            except TensorwireError as error:
                name_first_user(error, call, slot)
                raise
    return uses_store


def name_first_user(error: TensorwireError, call: Call, slot: int) -> None:
    """Puts the first step of a pipeline that takes an input in front of an error about it."""
    for number, step in enumerate(call.steps if call.name == "pipeline" else ()):
        if Input(slot) in references(step.arguments):
            name_step(error, number, step.op)
            return


def log_deletes(call: Call, caller: Caller) -> None:
    """Comes before the commit, so that neither a crash nor a cancellation can hide a delete."""
    if caller.label is not None:
        for name in sorted({_names(*step)[-1] for step in call.steps if _deletes(*step)}):
            log.info("token %r deletes: %s: %r", caller.label, call.name, name)


def _deletes(op: str, arguments: Arguments) -> bool:
    return op in _DELETES or (op in _MAY_DELETE and bool(dict(arguments).get(_MAY_DELETE[op])))


def _names(op: str, arguments: Arguments) -> list[str]:
    """The tensors or collections that a step names. Any delete is from the last."""
    keys = ["collection" if op in collections.CALLS else "name"]
    keys += ["new_name"] * (op == "rename_collection")
    return [str(dict(arguments).get(key, "")) for key in keys]
