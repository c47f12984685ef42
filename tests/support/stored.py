"""The typed methods in this process, with each search's corpus treated as a stored tensor."""

import numpy as np

from tensorwire_server.core.budget import Budget
from tensorwire_server.core.parts import HostPart
from tensorwire_server.store.attachments import Attachments
from tests.support.in_process import InProcess, Traced


def stored(array, limit=1 << 40):
    """An operand that keeps what is derived from it."""
    return HostPart(array, attachments=Attachments(Budget(limit)))


class StoredCorpus(InProcess):
    """What a search derives from its corpus is kept until `forget`, as the store would keep it.

    So later calls must pass the same corpus, or that with rows appended or marked stale.
    """

    def __init__(self, backend, limit=1 << 40):
        super().__init__(backend)
        self.budget = Budget(limit)
        self.attachments = Attachments(self.budget)

    def forget(self):
        self.attachments.close()
        self.attachments = Attachments(self.budget)
        return self

    def _plan(self, op, fields):
        corpus = HostPart(np.require(fields["corpus"], None, "CAWE"), attachments=self.attachments)
        return super()._plan(op, fields | {"corpus": corpus})


class TracedStoredCorpus(StoredCorpus, Traced):
    """Its untraced first run makes the attachments, which are the store's memory."""
