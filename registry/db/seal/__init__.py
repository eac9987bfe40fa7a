"""Queries and events for freezes, openings, caveats and claims."""
