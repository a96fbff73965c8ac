"""From raw files to the store: readers, unit conversion and validation."""
