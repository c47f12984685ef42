"""The CUDA back end beside PyTorch, in one process: ``python -m bench.gpu --help``."""
