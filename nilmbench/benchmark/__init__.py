"""Tasks, models and seeds: planned, fitted, scored and ranked."""
