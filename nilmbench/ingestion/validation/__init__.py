"""Checks on a house's readings before it is stored."""
