"""Read-only queries for status, listings and reports, and the execution of user SQL."""
