"""Queries for the rows that jobs have committed."""
