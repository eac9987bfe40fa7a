"""Reads and validates study protocols that are declared in TOML or in Python."""
