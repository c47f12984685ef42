"""The transports that reach a server by gRPC. That of `embedded` is in the server's package."""
