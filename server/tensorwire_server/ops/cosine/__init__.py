"""The cosine of paired rows, and its gradients."""
