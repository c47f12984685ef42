"""What a search kernel is asked."""

from dataclasses import dataclass

from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, DType
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.rules import float_type


@dataclass(frozen=True)
class Search:
    """Queries, a corpus, and the rows of it that may answer them. Every value is checked."""

    # (N, M), of any type.
    corpus: Operand
    # (Q, M), of any type. In a self-search this is ``corpus`` itself.
    queries: Operand
    metric: Metric
    # A host array of N booleans: the rows that may be returned. None keeps them all.
    keep: Array | None = None
    # A host array of Q int64: a row that each query leaves out, or -1 for none.
    skip: Array | None = None

    @property
    def dtype(self) -> DType:
        """The type that distances are rounded to, before they are compared."""
        return float_type(self.corpus)

    @property
    def features(self) -> int:
        return self.corpus.shape[1]
