"""Values that can be derived again, kept for as long as the budget has room for them."""

from collections.abc import Hashable
from typing import Any, TypeAlias

from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.context import Context

# The first item is the kind of value.
Key: TypeAlias = tuple[str, Hashable]


class Cache:
    """Any thread may use it. What a call gets or puts stays counted until that call ends."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        # Least recently used first. Guarded by the budget's lock, as any thread may evict.
        self._entries: dict[Key, tuple[Any, Claim]] = {}
        self._closed = False

    def get(self, ctx: Context, key: Key) -> Any:
        """None if there is none."""
        budget = self.budget
        with budget.lock:
            if (entry := self._entries.pop(key, None)) is None:
                return None
            value, claim = self._entries[key] = entry
            budget.evictable[claim] = budget.evictable.pop(claim)
            ctx.attached.append((claim.retain(), None))
            return value

    def put(self, ctx: Context, key: Key, value: Any, nbytes: int, most: int | None = None) -> bool:
        """Replaces the key's value, and tells whether there was room. Of its kind, only the
        ``most`` recently used stay."""
        budget = self.budget
        with budget.lock:
            # The next value usually shares most of the last one's memory, and so takes its claim.
            claim = self._entries[key][1] if key in self._entries else Claim(budget)
            if self._closed or budget.used - claim.nbytes + nbytes > budget.limit:
                return False
            claim.resize(nbytes)
            self._entries[key] = value, claim
            budget.evictable[claim] = lambda: self._drop(key)
            self.get(ctx, key)
            if most is not None:
                for other in [each for each in self._entries if each[0] == key[0]][:-most]:
                    self._drop(other)
            return True

    def close(self) -> None:
        with self.budget.lock:
            self._closed = True
            for key in list(self._entries):
                self._drop(key)

    def _drop(self, key: Key) -> None:
        claim = self._entries.pop(key)[1]
        del self.budget.evictable[claim]
        claim.release()
