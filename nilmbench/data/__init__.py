"""Houses, the Parquet store, alignment, labelling and simulation."""
