"""The GPU rows of searches."""

from dataclasses import replace

import torch
from torch.nn import functional

from bench.gpu.row import CHECKED, HOST_SECONDS, MILLION, Draw, Row, exact_distances, normwise

K = 10
# A peer's block of queries has this many scores, which is 4 GiB of float32.
PEER_SCORES = 1 << 30


def scorer(d, dtype, metric):
    """Scores that order as the distances do, block by block. The corpus's side is ready."""
    corpus = functional.normalize(d.corpus, dim=-1) if metric == "cosine" else d.corpus
    halves = (corpus.square().sum(-1) / 2).to(dtype)
    corpus, queries = corpus.to(dtype), d.queries.to(dtype)

    def scores(block):
        if metric == "cosine":
            return block @ corpus.T
        if corpus.ndim == 3:
            return torch.baddbmm(halves[:, None], block, corpus.mT, beta=-1)
        return torch.addmm(halves, block, corpus.T, beta=-1)

    blocks = queries.split(max(PEER_SCORES // halves.numel(), 1), dim=-2)
    return lambda: ((block, scores(block)) for block in blocks)


def first_distances(d, metric):
    """From the first queries of the first corpus, to all its rows."""
    queries, corpus = (x[0] if x.ndim == 3 else x for x in (d.queries, d.corpus))
    queries = queries[:CHECKED].double()
    if metric == "cosine":
        return 1 - functional.normalize(queries) @ functional.normalize(corpus.double()).T
    return torch.cat([exact_distances(queries, rows) for rows in corpus.split(1 << 20)], dim=1)


def search_data(count, shape, kind=Draw.normal):
    *batch, _, features = shape
    return lambda draw: {
        "corpus": kind(draw, *shape),
        "queries": kind(draw, *batch, count, features),
    }


def knn(count, shape, label, *, k=K, metric="minkowski", targets=(None, None)):
    def peer(dtype):
        def prepare(d):
            blocks = scorer(d, dtype, metric)

            def call():
                found = [scores.topk(min(k, scores.shape[-1])) for _, scores in blocks()]
                return (
                    found[0]
                    if len(found) == 1
                    else [torch.cat(x) for x in zip(*found, strict=True)]
                )

            return call

        return prepare

    def missed(d, _, indices):
        """The share of the rows found that are farther than the true kth, beyond rounding."""
        distances = first_distances(d, metric)
        indices = indices.flatten(0, -2)[: len(distances)]
        kth = distances.topk(indices.shape[1], largest=False).values[:, -1:]
        return float((distances.gather(1, indices) > kth * (1 + 2**-22)).double().mean())

    return Row(
        name=f"knn, {count:,} {'query' if count == 1 else 'queries'}, {label}",
        data=search_data(count, shape),
        ours=lambda ops, d: ops.knn(d.queries, d.corpus, k, metric=metric),
        peers={
            "PyTorch": (peer(torch.float32), targets[0]),
            "PyTorch, float16": (peer(torch.float16), targets[1]),
        },
        error=missed,
        tolerance=0,
    )


def radius_search(count, shape, label, radius):
    def peer(d):
        blocks = scorer(d, torch.float32, "minkowski")

        def call():
            ((queries, scores),) = blocks()
            least = (queries.square().sum(1, keepdim=True) - radius**2) / 2
            owners, rows = (scores >= least).nonzero(as_tuple=True)
            firsts = torch.arange(len(queries) + 1, device=rows.device)
            return scores[owners, rows], rows, torch.searchsorted(owners.contiguous(), firsts)

        return call

    def wrong(d, _, indices, offsets):
        """The number of rows that are on the wrong side of the radius."""
        inside = first_distances(d, "minkowski").float() <= radius
        for query, row in enumerate(inside):
            row[indices[offsets[query] : offsets[query + 1]]] ^= True
        return float(inside.sum())

    def ours(ops, d):
        found = ops.radius_search(d.queries, d.corpus, radius)
        return found.distances, found.indices, found.offsets

    return Row(
        name=f"radius_search, {count:,} queries, {label}",
        data=search_data(count, shape),
        ours=ours,
        peers={"PyTorch": (peer, 3)},
        error=wrong,
        tolerance=0,
    )


def chamfer():
    def data(draw):
        return {"x": draw.normal(8, 2048, 3), "y": draw.normal(8, 2048, 3)}

    def in_torch(x, y):
        squares = torch.cdist(x, y).square()
        return squares.amin(1).mean() + squares.amin(2).mean()

    def ours(ops, d):
        def one_way(step, queries, corpus):
            squares, _ = step("knn", queries=queries, corpus=corpus, k=1, metric="sqeuclidean")
            return step("reduce", x=squares, how="mean")[0]

        def steps(step):
            there, back = one_way(step, d.x, d.y), one_way(step, d.y, d.x)
            return step("combine", x=there, y=back, how="add")[0]

        return ops.chain(steps)

    return Row(
        name="Chamfer loss as the five steps of a pipeline, 8 × 2,048 × 3",
        data=data,
        ours=ours,
        peers={"PyTorch": (lambda d: lambda: in_torch(d.x, d.y), 2)},
        error=lambda d, loss: normwise(loss, in_torch(d.x.double(), d.y.double())),
        tolerance=1e-6,
    )


def find_duplicates(shape, label, similarity=0.95):
    """Every hundredth row of the second half is a near copy of one in the first."""

    def planted(rows):
        originals = torch.arange(0, len(rows) // 2, 100, device=rows.device)
        return originals + len(rows) // 2, originals

    def data(draw):
        rows = functional.normalize(draw.with_head(*shape))
        copies, originals = planted(rows)
        rows[copies] = functional.normalize(rows[originals] + 0.1 * rows[copies])
        return {"x": rows}

    def peer(dtype):
        """Each row's nearest earlier one, by blocks of the triangle."""

        def prepare(d):
            x, size = d.x.to(dtype), max(PEER_SCORES // len(d.x), 1)

            def block(start):
                scores = x[start : start + size] @ x[: start + size].T
                scores[:, start:].tril_(-1)
                return scores.max(1)

            def call():
                found = [block(start) for start in range(0, len(x), size)]
                best, nearest = map(torch.cat, zip(*found, strict=True))
                (rows,) = (best >= similarity).nonzero(as_tuple=True)
                return rows, nearest[rows]

            return call

        return prepare

    def wrong(d, rows, originals, *rest):
        found, expected = (
            torch.stack(each).T.tolist() for each in ((rows, originals), planted(d.x))
        )
        return float(len({*map(tuple, found)} ^ {*map(tuple, expected)}))

    return Row(
        name=f"find_duplicates at {similarity}, {label}",
        data=data,
        ours=lambda client, d: client.find_duplicates(d.x, 1 - similarity, metric="cosine"),
        embedded=True,
        peers={
            "PyTorch": (peer(torch.float32), None),
            "PyTorch, float16": (peer(torch.float16), 10),
        },
        error=wrong,
        tolerance=0,
    )


ONE_QUERY, *BATCHES = (knn(n, MILLION, "1M × 384", targets=(3, 1)) for n in (1, 16, 256, 4096))

ROWS = [
    replace(ONE_QUERY, host_seconds=HOST_SECONDS),
    *BATCHES,
    replace(
        knn(4096, MILLION, "1M × 384 with a head"),
        data=search_data(4096, MILLION, Draw.with_head),
        beside=(BATCHES[-1].name, "Gaussian rows", 2),
    ),
    knn(256, MILLION, "1M × 384, cosine", metric="cosine"),
    knn(1, MILLION, "1M × 384, k = 20,000", k=20_000, targets=(1, None)),
    *(knn(count, (10**7, 128), "10M × 128") for count in (1, 1024)),
    knn(30_000, (300_000, 3), "300k × 3, k = 8", k=8),
    knn(2048, (16, 2048, 3), "in each of 16 clouds of 2,048 × 3, k = 1", k=1, targets=(3, None)),
    chamfer(),
    radius_search(256, MILLION, "1M × 384", 24.5),
    find_duplicates(MILLION, "1M × 384 with a head"),
]
