"""Times each workload beside its peers: ``python -m bench --help``."""
