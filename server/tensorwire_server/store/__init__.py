"""Named tensors, in memory and on disk."""
