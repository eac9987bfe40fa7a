"""Alembic revisions, installed as `registry.migrations`."""
