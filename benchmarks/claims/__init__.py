"""Simulations of how often claims get wrong verdicts, and a benchmark of the time to compute a claim.

docs/claims.md has the measured figures.
"""
