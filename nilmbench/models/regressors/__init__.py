"""The built-in models of power: one file with a `MODEL` for each."""
