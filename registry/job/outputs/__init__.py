"""Validates and records a job's per-example predictions and scores, risk tests, and search trials."""
