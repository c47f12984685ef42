"""Who may use a name now. Writes take turns, and only those in place wait for readers."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary


class Access:
    """For the event loop alone, so that no worker thread ever waits here."""

    def __init__(self) -> None:
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._readers: Counter[str] = Counter()
        self._updating: set[str] = set()
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def reading(self, names: Collection[str]) -> AsyncIterator[None]:
        """Takes all names at once: a reader that held one while it waited could deadlock."""
        await self._until(lambda: self._updating.isdisjoint(names))
        self._readers.update(names)
        try:
            yield
        finally:
            self._readers -= Counter(names)
            self._notify()

    @asynccontextmanager
    async def writing(self, name: str, in_place: bool) -> AsyncIterator[None]:
        async with self._turns.setdefault(name, asyncio.Lock()):
            if not in_place:
                yield
                return
            # Readers that the last update woke go first, or a run of updates would starve them.
            await asyncio.sleep(0)
            self._updating.add(name)
            try:
                await self._until(lambda: not self._readers[name])
                yield
            finally:
                self._updating.remove(name)
                self._notify()

    async def _until(self, ready: Callable[[], bool]) -> None:
        while not ready():
            await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()
