"""Integrity checks of the ledger, the stored files, the schema and the freezes."""
