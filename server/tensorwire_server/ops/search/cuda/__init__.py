"""Search on a GPU. The host queues the whole of a `knn`, and waits only for its answer.

searches.py    the entry points, and the scan of some queries over the corpus
strips.py      the rows that are on the device at one time, and their stages
queries.py     queries on the device, with what a scan has learnt about each
stand_ins.py   rows as int8 or float32 points, and the compact copy of a stored corpus
screens.py     mark the pairs in a stage that may be near enough
select.py      scores marked pairs exactly, keeps the best, and so tightens the limits
points.py      both of those steps in one kernel, for many points with few features
"""
