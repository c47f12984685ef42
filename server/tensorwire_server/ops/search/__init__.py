"""Exact search: `knn` and `radius_search`.

    plans       check a call, and turn it into a `Search` (request, filter, sizes)
    joins       take one with very many pairs through a `Join`, or a graph: see sketch/
    corpus      takes it to memory, a file or a cluster, and merges what the parts have `Found`
    kernels     search one part, with cpu/ or cuda/

A kernel goes through its part tile by tile, in three steps:

- screen: drop the pairs that provably lie beyond a query's limit (see `bounds`).
- score: give the rest to the one exact routine, from which every returned distance comes.
- select: keep the best, which tightens the limits for the next tile.

Real embeddings are mostly screened by a few features alone: see `axes`.
With few features, a k-d tree proposes the rows in place of the screens: see cpu/tree.
"""
