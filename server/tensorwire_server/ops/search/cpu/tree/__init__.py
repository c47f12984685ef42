"""A k-d tree, which proposes rows to the exact routine when there are few features.

    on_numba    chooses between a tree and the scan, by `costs`, and takes the queries through it
    kept        the tree of a stored corpus, through its appends and row updates
    layout      the arrays of a tree, which `build_on_numba` fills and `walk_on_numba` reads

The NumPy back end has no tree.
"""
