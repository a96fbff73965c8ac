"""The Parquet store: manifests, transactions, and local or S3 paths."""
