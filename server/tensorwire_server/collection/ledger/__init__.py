"""A collection's ids and fields: a log of Arrow batches, and the indexes that read it.

A collection is two stored tensors that only grow, so it has all the store's guarantees. A row of
its vectors is a *slot*, and its log says which id and fields each slot has, and which are dead.
"""
