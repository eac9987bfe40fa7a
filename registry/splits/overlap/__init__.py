"""Detects leakage between splits: shared examples, shared groups and overlapping time ranges."""
