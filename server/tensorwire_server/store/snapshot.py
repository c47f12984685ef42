"""The versions that one call reads."""

from tensorwire_server.core.budget import Claim
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.store.access import Hold
from tensorwire_server.store.names import is_internal
from tensorwire_server.store.parts import Resident
from tensorwire_server.store.store import Store
from tensorwire_server.store.version import Version


class Snapshot:
    """A call first looks names up, to be planned. It may use their values only once it `take`s
    the snapshot, which it does after any upload, so that a slow one never holds up a write."""

    __slots__ = ("_claims", "_holds", "_refuses_stale", "_versions", "store")

    def __init__(self, store: Store, refuses_stale: bool = True) -> None:
        self.store, self._refuses_stale = store, refuses_stale
        # Every name that was looked up, with None for one that had no tensor.
        self._versions: dict[str, Version | None] = {}
        self._holds: list[Hold] = []
        self._claims: list[Claim] = []

    def find(self, name: str) -> Version | None:
        """It gives the same for a name each time, until the snapshot is taken."""
        if name not in self._versions:
            if self._refuses_stale and self.store.follower:
                self.store.follower.check_current(name)
            self._versions[name] = self.store.versions.get(name)
        return self._versions[name]

    def get(self, name: str) -> Version:
        if (version := self._versions.get(name) or self.find(name)) is None:
            raise self.store.missing(name)
        return version

    def forget(self) -> None:
        """Before a wait, so that a tensor that is replaced meanwhile can give its memory back."""
        self._versions = dict.fromkeys(self._versions)

    def take(self, cancellation: Cancellation) -> bool:
        """Moves to the current versions, which stay whole until `release`. Tells if any changed."""
        store, versions, changed = self.store, self._versions, False
        # Collections last. A write to one holds a tensor while it waits for its turn, so whoever
        # has that turn must not wait for a reader that is still in line for the tensor.
        internal = {*filter(is_internal, versions)}
        for names in filter(None, (versions.keys() - internal, internal)):
            self._holds.append(store.readers.acquire(names, False, cancellation))
        with store.lock:
            for name, seen in versions.items():
                versions[name] = version = store.versions.get(name)
                changed |= version is not seen
                if version is not None and isinstance(version.part, Resident):
                    self._claims.append(version.part.claim.retain())
        return changed

    def release(self) -> None:
        self._versions.clear()
        while self._claims:
            self._claims.pop().release()
        while self._holds:
            self.store.readers.release(self._holds.pop())
