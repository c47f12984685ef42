"""Times each workload beside its peers: ``python -m tests.benchmarks --help``."""
