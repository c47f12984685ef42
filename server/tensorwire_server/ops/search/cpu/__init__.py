"""Search on the CPU, for NumPy and Numba: screen a tile, score what is left, select."""
