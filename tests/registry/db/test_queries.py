"""What the typed queries share."""

import socket
from dataclasses import dataclass

import pytest
from sqlalchemy import func, select

from registry.db import ledger, schema
from registry.db.engine import retry
from registry.db.engine.database import Database
from registry.db.engine.errors import DatabaseError, UnreachableError
from registry.db.engine.location import resolve_database_location
from registry.db.queries import build_id_filter, select_fields
from registry.model.states import EventKind
from tests.lab import Lab
from tests.registry import toy
from tests.registry.audit.test_tampering import tamper_with_table


def test_a_misspelt_column_fails_before_any_query_runs():
    @dataclass
    class Misspelt:
        regsitry_id: str

    with pytest.raises(KeyError, match="regsitry_id"):
        select_fields(Misspelt, schema.origin)


def test_repeated_column_names_of_a_user_query_get_unique_suffixes(any_lab):
    with any_lab.open_registry():
        (row,) = any_lab.sql("SELECT 1 AS a, 2 AS a, 3 AS a_2, 4 AS a")
    assert row == {"a": 1, "a_3": 2, "a_2": 3, "a_4": 4}


def test_a_misspelt_column_is_never_written_as_null(lab):
    row = {"budget": "a", "micros": 1, "total": 1, "timeuot": 60}
    with (
        lab.open_registry() as registry,
        pytest.raises(KeyError, match="timeuot"),
        registry.db.write() as connection,
    ):
        ledger.append_event(connection, EventKind.RESERVE, "a", {schema.reservation: [row]})


@pytest.mark.parametrize(
    ("ids", "expected_count"), [([], 0), ([1], 1), ([2, 3], 0), (range(300_000), 1)], ids=repr
)
def test_a_query_can_name_any_number_of_ids(empty_lab, ids, expected_count):
    with empty_lab.open_registry() as registry, registry.db.read() as connection:
        condition = build_id_filter(schema.event.c.id, ids)
        count_query = select(func.count()).select_from(schema.event)
        assert [connection.scalar(count_query.where(c)) for c in (condition, ~condition)] == [
            expected_count,
            1 - expected_count,
        ]


def test_a_stored_state_that_no_release_writes_gets_a_message(lab, inline_jobs):
    name = toy.write_one_stage(lab, "pass")
    lab.ok("run", name)
    with tamper_with_table(lab, "ending", "UPDATE ending SET status = 'dnoe'"):
        result = lab.call("run", name)
    assert (result.code, "'dnoe'" in result.err, "sealbook audit" in result.err) == (1, True, True)


@pytest.fixture
def clock(monkeypatch):
    """A fake clock that advances only in `time.sleep`, or when a test sets it."""
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr("time.sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))
    return now


def test_the_wait_for_a_server_counts_from_the_first_failure(clock):
    def raise_unreachable():
        clock[0] = clock[0] or 1000  # the first try works for a long time before the connection drops
        raise UnreachableError("down")

    with pytest.raises(UnreachableError, match="down"):
        retry.retry_on_disconnect(raise_unreachable, timeout=10)
    assert clock[0] == 1010


def test_only_a_lost_connection_is_retried(clock):
    errors = iter([UnreachableError("down"), DatabaseError("full"), None])

    def raise_next_error():
        raise next(errors)

    with pytest.raises(DatabaseError, match="full"):
        retry.retry_on_disconnect(raise_next_error)


@pytest.fixture
def unreachable_database(monkeypatch, tmp_path):
    """A database on which every connection attempt fails as if the server were down."""

    def refuse_connection(self):
        raise UnreachableError("down")

    monkeypatch.setattr(Database, "connection", refuse_connection)
    return Database(resolve_database_location(str(tmp_path / "registry.db")))


@pytest.mark.parametrize("method", ["read", "write"])
@pytest.mark.parametrize(("timeout", "wait", "expected_seconds"), [(0, True, 0), (9, True, 9), (9, False, 0)])
def test_a_transaction_waits_for_the_reconnect_timeout(
    unreachable_database, clock, method, timeout, wait, expected_seconds
):
    unreachable_database.reconnect_timeout = timeout
    with pytest.raises(UnreachableError, match="down"), getattr(unreachable_database, method)(wait=wait):
        pass
    assert clock[0] == expected_seconds


def test_nested_retries_share_one_timeout_and_are_logged(unreachable_database, clock, caplog):
    unreachable_database.reconnect_timeout = 9
    with caplog.at_level("DEBUG", "sealbook"), pytest.raises(UnreachableError, match="down"):
        unreachable_database.run_with_reconnect(
            lambda: unreachable_database.read_with_retry(ledger.get_ledger_head)
        )
    assert clock[0] == 9
    assert caplog.messages[:2] == ["Reconnecting for up to 9 s: down", "Reconnect attempt 1 failed"]


def test_a_connection_timeout_is_retried(postgres, tmp_path, monkeypatch):
    import psycopg

    connect = psycopg.connect
    with (
        Lab(tmp_path, postgres.create()).open_registry() as registry,
        socket.create_server(("127.0.0.1", 0)) as silent_server,
    ):
        ports = [silent_server.getsockname()[1], postgres.port]

        def connect_to_next_port(*args, **options):
            return connect(*args, **options | {"port": ports.pop(0), "connect_timeout": 2 if ports else 60})

        registry.db.close()
        monkeypatch.setattr(psycopg, "connect", connect_to_next_port)
        monkeypatch.setattr(retry, "RETRY_INTERVAL_SECONDS", 0)
        assert registry.db.read_with_retry(lambda connection: connection.scalar(select(1))) == 1
    assert ports == []


def test_postgres_never_compiles_a_query(postgres, tmp_path):
    with Lab(tmp_path, postgres.create()).open_registry() as registry:
        for transaction in (registry.db.read, registry.db.write):
            with transaction() as connection:
                assert connection.scalar(select(func.current_setting("jit"))) == "off"
