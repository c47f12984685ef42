"""Rankings by more than distance, and counts by value, built on the exact searches."""
