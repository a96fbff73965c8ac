"""The format of a sweep directory, and its migration from earlier formats."""
