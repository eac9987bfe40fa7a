"""Runs a job or a group of jobs in a separate process, supervises it, and records the outcome."""
