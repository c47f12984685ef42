"""Holds the steps of a call to its caller's role and prefix, and logs what they delete."""

import logging

from tensorwire_server.engine.exchange import Exchange
from tensorwire_server.store.names import public

log = logging.getLogger(__name__)


def check(exchange: Exchange) -> None:
    """Comes before any look at the store, so a refusal does not tell whether a name exists."""
    caller = exchange.caller
    if caller.may_write and not caller.prefix:
        return
    for step in exchange.steps:
        with step:
            if step.write:
                caller.check_may_write()
                caller.check_name(public(step.write.name))
            for operand in step.operands:
                if operand.stored is not None:
                    caller.check_name(public(operand.stored))


def log_deletes(exchange: Exchange) -> None:
    """Comes before the commit, so that neither a crash nor a cancellation can hide a delete."""
    if exchange.caller.label is None:
        return
    deleted = {
        public(step.write.name)
        for step in exchange.steps
        if step.write and (step.op == "delete" or exchange.name.startswith("delete"))
    }
    for name in sorted(deleted):
        log.info("token %r deletes: %s: %r", exchange.caller.label, exchange.name, name)
