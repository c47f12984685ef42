"""The plans of the calls on collections, made of the store's ledgers and of search."""
