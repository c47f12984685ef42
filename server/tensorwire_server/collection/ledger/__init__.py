"""A collection's ids and fields: the entries of its log, and the columns that they add up to.

A row of a collection's vectors is a *slot*. The ledger says which id and fields each slot has, and
which slots are dead, since their rows were deleted or replaced.
"""
