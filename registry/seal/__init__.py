"""Freezes a version, opens its held-out splits, and recovers openings after a database rollback."""
