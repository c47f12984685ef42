"""The Tensorwire server. Imports run one way: rpc → engine → {ops, store} → backends."""
