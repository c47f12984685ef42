"""Messages and stubs of the protocol, generated from the protos by `make generate`."""
