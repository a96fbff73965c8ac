"""The built-in estimators that need no neural network."""
