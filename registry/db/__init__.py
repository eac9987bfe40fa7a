"""The database: its tables, transactions and ledger, and every query, grouped by subject."""
