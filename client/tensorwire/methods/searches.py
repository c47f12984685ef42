"""The ops that search rows, and those that compare all pairs of them."""

from tensorwire import options
from tensorwire.arguments import TensorLike
from tensorwire.methods.kinds import Methods, step
from tensorwire.options import Metric, Progress
from tensorwire.results import Clusters, Duplicates, Indices, Matches, Neighbors
from tensorwire.values import Value


def _counts(counts: Indices) -> Indices:
    return counts


class Searches(Methods):
    @step(Neighbors[Value, Value])
    def knn(
        self,
        queries: TensorLike | None,
        corpus: TensorLike,
        k: int,
        *,
        p: float | None = None,
        metric: Metric = "minkowski",
        mask: TensorLike | None = None,
        exclude: TensorLike | None = None,
        include: TensorLike | None = None,
        candidates: TensorLike | None = None,
        groups: TensorLike | None = None,
        query_groups: TensorLike | None = None,
        lengths: TensorLike | None = None,
        progress: Progress | None = None,
        timeout: float | None = None,
    ) -> Neighbors:
        """The exact ``k`` nearest rows of ``corpus``, or all eligible rows if there are fewer.

        With ``queries=None`` each row searches the others. ``mask`` keeps the rows marked true,
        ``include`` those listed, and ``exclude`` lists rows to leave out. Each query ranks only its
        own ``candidates``, and no row of its own group. A corpus of shape (B, N, M) is a batch of
        searches, with ``lengths`` rows in each. Where queries differ in their eligible rows, a
        short answer is padded with a distance of infinity and the index N.
        """
        fields = {
            "queries": queries,
            "corpus": corpus,
            "k": k,
            "mask": mask,
            "exclude": exclude,
            "include": include,
            "candidates": candidates,
            "groups": groups,
            "query_groups": query_groups,
            "lengths": lengths,
            **options.metric_fields("knn", metric, p),
        }
        return self._perform("knn", fields, Neighbors, timeout, progress)

    @step(Matches[Value, Value])
    def radius_search(
        self,
        queries: TensorLike | None,
        corpus: TensorLike,
        radius: TensorLike,
        *,
        p: float | None = None,
        metric: Metric = "minkowski",
        mask: TensorLike | None = None,
        exclude: TensorLike | None = None,
        include: TensorLike | None = None,
        groups: TensorLike | None = None,
        query_groups: TensorLike | None = None,
        max_neighbors: int | None = None,
        progress: Progress | None = None,
        timeout: float | None = None,
    ) -> Matches:
        """Every row of ``corpus`` at a distance of at most ``radius``, in the order of `knn`.

        ``radius`` is one number, or one for each query. ``max_neighbors`` keeps each query's
        nearest. The filters are those of `knn`.
        """
        fields = {
            "queries": queries,
            "corpus": corpus,
            "mask": mask,
            "exclude": exclude,
            "include": include,
            "groups": groups,
            "query_groups": query_groups,
            "max_neighbors": max_neighbors,
            **options.radius_fields(radius),
            **options.metric_fields("radius_search", metric, p),
        }
        return self._perform("radius_search", fields, Matches, timeout, progress)

    @step(Value)
    def radius_count(
        self,
        queries: TensorLike | None,
        corpus: TensorLike,
        radius: TensorLike,
        *,
        p: float | None = None,
        metric: Metric = "minkowski",
        mask: TensorLike | None = None,
        exclude: TensorLike | None = None,
        include: TensorLike | None = None,
        progress: Progress | None = None,
        timeout: float | None = None,
    ) -> Indices:
        """How many rows `radius_search` would give each query. It lists none of them."""
        fields = {
            "queries": queries,
            "corpus": corpus,
            "mask": mask,
            "exclude": exclude,
            "include": include,
            **options.radius_fields(radius),
            **options.metric_fields("radius_count", metric, p),
        }
        return self._perform("radius_count", fields, _counts, timeout, progress)

    @step(Duplicates[Value, Value])
    def find_duplicates(
        self,
        x: TensorLike,
        radius: float,
        *,
        p: float | None = None,
        metric: Metric = "minkowski",
        progress: Progress | None = None,
        timeout: float | None = None,
    ) -> Duplicates:
        """The rows that have an earlier row within ``radius`` which is not a duplicate itself.

        So every row that is removed has a near one that stays.
        """
        fields = {"x": x, "radius": radius, **options.metric_fields("find_duplicates", metric, p)}
        return self._perform("find_duplicates", fields, Duplicates, timeout, progress)

    @step(Clusters[Value, Value])
    def dbscan(
        self,
        x: TensorLike,
        radius: float,
        *,
        min_samples: int = 5,
        p: float | None = None,
        metric: Metric = "minkowski",
        progress: Progress | None = None,
        timeout: float | None = None,
    ) -> Clusters:
        """Clusters by density, with scikit-learn's labels.

        A row is core if at least ``min_samples`` rows lie within ``radius``, itself included.
        """
        measure = options.metric_fields("dbscan", metric, p)
        fields = {"x": x, "radius": radius, "min_samples": min_samples, **measure}
        return self._perform("dbscan", fields, Clusters, timeout, progress)
