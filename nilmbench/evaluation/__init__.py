"""Train/test splits, metrics, scorers and confidence intervals, shared by all studies."""
