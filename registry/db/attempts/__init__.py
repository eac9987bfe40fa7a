"""Queries and ledger events for attempts: their costs, leases, looks, and the files that they accessed."""
