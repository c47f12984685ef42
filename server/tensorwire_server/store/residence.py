"""Moves the rows of a persistent matrix out of memory when that is short, and back when not."""

import logging
from contextlib import closing
from dataclasses import replace

from tensorwire_server.core import mappings
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.store.buffers import Buffers
from tensorwire_server.store.parts import Resident
from tensorwire_server.store.store import Store

log = logging.getLogger(__name__)


def move_to_file(store: Store, name: str, cancellation: Cancellation) -> None:
    with store.turn([name], cancellation):
        version = store.versions.get(name)
        if version and version.file and isinstance(version.part, Resident):
            version.file.hold()
            store.publish({name: replace(version, part=store.file_part(name, version.file))})


def move_to_memory(store: Store, name: str, cancellation: Cancellation) -> None:
    """If no call holds the memory. Writes wait only while it reads what they have added."""
    with closing(Buffers(store.budgets)) as buffers, Claim(store.budgets[0]) as claim:
        if not (version := store.versions.get(name)) or not (read := version.file):
            return
        if not claim.try_resize(read.spec.nbytes):
            return
        resident = buffers.adopt(mappings.empty(read.spec), claim)
        read.load(resident.array)
        with store.turn([name], cancellation):
            version = store.versions.get(name)
            if not (version and version.file and version.file.continues(read)):
                return
            resident = buffers.extend(resident, version.part.shape[0], claim)
            version.file.load(resident.array, read)
            buffers.keep_growth()
            store.publish({name: replace(version, part=resident)})
    log.info("%r is in memory again", name)
