"""Starts and ends attempts at jobs: leases, budgets, resume snapshots and stale inputs."""
