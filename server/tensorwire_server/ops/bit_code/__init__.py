"""Bit codes: the path that each sample takes through a tree, and the operations along it."""
