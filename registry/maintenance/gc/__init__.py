"""Garbage collection: deletes the stored files that no database row or pin references."""
