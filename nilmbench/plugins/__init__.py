"""Load, hash and ship users' code."""
