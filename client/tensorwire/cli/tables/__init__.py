"""Reads text tables as people save them. What could be read in two ways is refused."""
