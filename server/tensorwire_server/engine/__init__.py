"""Admits calls, runs them, and lets concurrent queries share a pass."""
