"""The only layer that knows gRPC: handlers, streams, security, health and status codes."""
