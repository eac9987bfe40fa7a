"""Builds a study's current definition (its draft) from its files, and registers it as a version."""
