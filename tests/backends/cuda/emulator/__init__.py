"""Runs the real launch code and kernel source on the CPU, and rejects what a GPU would misread."""
