"""Tasks: the segments that a model trains and is tested on, their resolution from suites, and leakage checks."""
