"""A writer waits for SQLite's lock for as long as others are writing."""

from unittest import mock

import pytest

from registry.db.engine import busy_retry, database
from registry.db.engine.errors import DatabaseError


def test_a_writer_waits_past_its_timeout_only_while_the_lock_holder_writes(lab, monkeypatch):
    monkeypatch.setattr(database, "LOCK_WAIT_SECONDS", 0.01)
    with lab.open_registry() as registry, lab.client() as holder:
        holder.execute("PRAGMA cache_size = 1")
        holder.execute("BEGIN IMMEDIATE")
        with pytest.raises(DatabaseError, match="locked"), registry.db.write():
            pass

        statements = [
            *(f"INSERT INTO setting VALUES ('{n}', hex(zeroblob(99999)))" for n in range(6)),
            "COMMIT",
        ]

        def run_holder_step_and_stat(file, real=busy_retry._stat_wal_file):
            holder.execute(statements.pop(0))
            return real(file)

        with mock.patch.object(busy_retry, "_stat_wal_file", run_holder_step_and_stat), registry.db.write():
            assert not statements
