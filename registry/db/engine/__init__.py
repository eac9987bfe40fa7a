"""Connections and transactions, and what differs between SQLite and Postgres."""
