"""What Numba kernels share: compiling, portable vectors, and the limits of the machine."""
