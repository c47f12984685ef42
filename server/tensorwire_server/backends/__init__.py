"""What kernels need of their hardware: compiling and SIMD on a CPU, and launches on a GPU."""
