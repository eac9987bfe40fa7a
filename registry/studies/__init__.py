"""Looks up and loads registered study versions, derives their state, and records notes."""
