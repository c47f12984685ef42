"""The seam for a kernel that searches a whole batch of small corpora at once."""

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.request import Search


@kernel(numba=".batches_on_numba")
def all_at_once(ctx: Context, search: Search) -> Found | None:
    """The answer for a batch, or None where searching its corpora one by one does as well."""
    return None
