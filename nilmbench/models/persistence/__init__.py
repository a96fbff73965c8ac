"""The saved-model format: its files, its class names, migration from earlier formats, and checks on loading."""
