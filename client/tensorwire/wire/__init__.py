"""The wire format, free of I/O. The server uses it too."""
