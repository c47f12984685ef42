"""Collections: their ledgers, the steps of their calls, and their compactor."""
