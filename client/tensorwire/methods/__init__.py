"""The typed methods, free of I/O. The sync modules are derived from the async ones."""
