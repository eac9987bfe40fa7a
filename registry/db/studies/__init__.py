"""Queries and events for studies, their versions, jobs, source files and notes."""
