"""What both ends know of a collection's rows: their limits, their columns and filters on them."""
