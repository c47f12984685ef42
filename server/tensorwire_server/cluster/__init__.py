"""Exact search of persistent matrices on a Dask cluster. Only this package imports Dask."""
