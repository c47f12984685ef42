"""The ops, a folder per family: shape rules in ``plans``, kernels in ``on_<back end>``."""
