"""Queries that relate database rows to the files in the registry's content-addressed file store."""
