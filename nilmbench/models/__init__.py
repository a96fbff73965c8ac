"""Model specs, built-in models, adapters, training and persistence. Independent of Ray and MLflow."""
