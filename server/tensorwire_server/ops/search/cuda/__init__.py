"""Search on a GPU. The host queues the whole of a `knn`, and waits only for its answer.

searches.py    the entry points, and their memory
joins.py       the pairs within a radius, for the ops that compare all pairs
scan.py        takes some queries over the corpus, in stages
strips.py      the rows that are on the device at one time, and their stages
queries.py     queries on the device, with what a scan has learnt about each
stand_ins.py   rows as int8 or float32 points, and the compact copy of a corpus
heads.py       the same, cut down to the first principal axes
screens.py     mark the pairs in a stage that may be near enough
select.py      scores marked pairs exactly, keeps the best, and so tightens the limits
lists.py       the same for a large k, and for all the rows within a radius
points.py      screens and scores in one kernel, for many points with few features
"""
