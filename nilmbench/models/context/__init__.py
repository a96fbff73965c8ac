"""The `context` model: gradient-boosted trees for each appliance, on features of the mains around each row."""
