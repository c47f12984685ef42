"""The hierarchical sigmoid: its loss, its gradients, and the likeliest classes."""
