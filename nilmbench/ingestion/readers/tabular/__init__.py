"""The reader of CSV files, Parquet files and DataFrames."""
