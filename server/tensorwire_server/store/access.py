"""Who may use a name now: many that share it or one that does not, in order of arrival."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager


class Access:
    """For the event loop alone, so that no worker thread ever waits here.

    A caller waits only for those that came before it, so none starves and none deadlocks.
    """

    def __init__(self) -> None:
        # For each name in use: when each holder or waiter leaves, and whether it wants it alone.
        self._lines: dict[str, dict[asyncio.Future[None], bool]] = {}

    @asynccontextmanager
    async def hold(self, names: Iterable[str], alone: bool) -> AsyncIterator[None]:
        lines = {name: self._lines.setdefault(name, {}) for name in names}
        ahead = [other for line in lines.values() for other in line if alone or line[other]]
        left = asyncio.get_running_loop().create_future()
        for line in lines.values():
            line[left] = alone
        try:
            if ahead:
                await asyncio.wait(ahead)
            yield
        finally:
            left.set_result(None)
            for name, line in lines.items():
                del line[left]
                if not line:
                    del self._lines[name]
