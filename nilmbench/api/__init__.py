"""One module for each call of the Python API. The CLI prints what these return."""
