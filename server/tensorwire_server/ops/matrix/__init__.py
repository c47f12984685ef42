"""Transposes and matrix products."""
