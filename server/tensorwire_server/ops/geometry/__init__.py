"""The cross product and its gradients."""
