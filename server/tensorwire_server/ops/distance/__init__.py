"""All-pairs distances and their gradients. The searches share the metrics and the tiles."""
