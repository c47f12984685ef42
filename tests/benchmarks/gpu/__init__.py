"""The CUDA back end beside PyTorch, in one process: ``python -m tests.benchmarks.gpu --help``."""
