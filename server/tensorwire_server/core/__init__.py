"""The data model, and what every layer above it shares. It imports no other layer."""
