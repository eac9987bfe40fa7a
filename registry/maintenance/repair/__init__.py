"""Restoring lost and damaged files of the store."""
