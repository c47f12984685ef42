"""Ops that compare all pairs of rows, and whose memory follows the rows and never the pairs.

Each is written once, on the host, above the `Join` of the search family.
"""
