"""Computes the verdicts on a study's claims from the per-example scores that its jobs recorded."""
