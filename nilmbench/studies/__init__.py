"""The built-in studies: each has a config, tasks, and a report."""
