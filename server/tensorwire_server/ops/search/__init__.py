"""Exact search: `knn` and `radius_search`.

`plans` turns a call into a `Search`, which the two kernels of `on_numpy` answer. On the CPU they
`sweep` the corpus tile by tile, in three steps that each have a NumPy and a Numba version:

- ``screens``: drop the pairs that provably lie beyond a query's limit (see `bounds`).
- ``exact``: score the rest, with the one routine that gives every returned distance.
- ``select``: keep the best, which tightens the limits for the next tile.
"""
