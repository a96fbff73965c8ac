"""Workspace paths, atomic writes, hashing, timestamps and configuration types."""
