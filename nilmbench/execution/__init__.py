"""Trials, the result cache and Ray. This package knows nothing of electricity."""
