"""Renders tables, figures and HTML reports, and prints to the terminal."""
