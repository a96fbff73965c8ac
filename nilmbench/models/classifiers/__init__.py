"""The built-in models of on/off states: one file with a `MODEL` for each."""
