"""A registry in a read-only directory, and on a full disk."""

import errno
import shutil
import sqlite3
import subprocess
from contextlib import ExitStack, closing
from functools import cache
from types import SimpleNamespace
from unittest import mock

import pytest

from registry.db.engine.errors import DatabaseError
from registry.db.reporting import user_sql
from registry.formats.hashing import hash_bytes
from registry.project import hash_cache
from tests.lab import Lab
from tests.registry import toy
from tests.registry.hosts import confined
from tests.registry.inline import run_jobs_inline

STATES = ["closed", "killed", "copied"]
COMMON_CONFINEMENTS = ["permissions", "full disk"]
NOTES_QUERY = "SELECT text FROM notes"
READ_COMMANDS = [
    ["audit"],
    ["results", "toy"],
    ["sql", NOTES_QUERY],
    ["studies"],
    ["status", "toy"],
    ["runs", "toy"],
    ["why", 1],
    ["logs", 1],
    ["diff", 1, 2],
    ["overlap", "toy"],
    ["budget", "show"],
]
WRITE_COMMANDS = [
    ["note", "toy", "More."],
    ["run", "toy.toml", "--as", "again"],
    ["run", "toy.toml", "--set", "data.draw=7", "--as", "other"],
    ["budget", "set", "cloud", "--cap", 1, "--hourly", 1],
    ["--db", "new/registry.db", "budget", "set", "cloud", "--cap", 1, "--hourly", 1],
]


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    """Three copies of a registry. In the last two, its note is only in `-wal`, with and without `-shm`."""
    directory = tmp_path_factory.mktemp("source")
    lab = toy.write_study(Lab(directory / "closed"))
    with run_jobs_inline():
        lab.ok("run", "toy.toml", "--open")
    with lab.client() as holder:
        # An open reader prevents the WAL checkpoint on close.
        holder.execute("SELECT count(*) FROM event").fetchall()
        lab.ok("note", "toy", "Only in the log.")
        # Closing a file that this process has locked would drop the lock, so another process copies.
        for state in STATES[1:]:
            subprocess.run(["cp", "-r", lab.directory, directory / state], check=True)
    (directory / "copied/.sealbook/registry.db-shm").unlink()
    assert not list(lab.directory.glob(".sealbook/*-wal"))
    immutable_uri = f"{(directory / 'copied/.sealbook/registry.db').as_uri()}?immutable=1"
    with closing(sqlite3.connect(immutable_uri, uri=True)) as without_wal:
        assert without_wal.execute(NOTES_QUERY).fetchall() == []
    return directory


@pytest.fixture(scope="module")
def unwritable_host_factory(source_directory, tmp_path_factory):
    """Starts one process for each kind of confinement."""

    @cache
    def start_host(confinement):
        disk = tmp_path_factory.mktemp("stuck") / "disk"
        process = stack.enter_context(confined.start_confined_process(confinement, source_directory, disk))
        stack.callback(confined.set_writable, disk, True)
        return SimpleNamespace(
            confinement=confinement,
            disk=disk,
            call=lambda state, *args: confined.send_command(process, disk / state, *args),
        )

    with ExitStack() as stack:
        yield start_host


@pytest.fixture
def unwritable_host(request, unwritable_host_factory):
    return unwritable_host_factory(request.param)


def build_cases(states):
    """By default, a read-only mount and a quota are tested in one state. The other two are tested in all."""
    return [
        pytest.param(
            confinement,
            state,
            marks=[] if confinement in COMMON_CONFINEMENTS or state == "copied" else pytest.mark.extended,
        )
        for confinement in confined.PREFIXES
        for state in states
    ]


@pytest.mark.parametrize(("unwritable_host", "state"), build_cases(STATES), indirect=["unwritable_host"])
def test_reading_sees_every_commit(unwritable_host, source_directory, state):
    for command in READ_COMMANDS[:3]:
        result = unwritable_host.call(state, *command, "--format", "json")
        assert result.code == 0, result.text
        assert result.out == Lab(source_directory / "closed").ok(*command, "--format", "json")
    assert "Only in the log." in result.out


@pytest.mark.parametrize(
    "unwritable_host",
    [
        pytest.param(confinement, marks=[] if confinement in COMMON_CONFINEMENTS else pytest.mark.extended)
        for confinement in confined.PREFIXES
    ],
    indirect=True,
)
def test_every_command_that_only_reads_works(unwritable_host):
    for command in READ_COMMANDS[3:]:
        result = unwritable_host.call("copied", *command)
        assert result.code == 0, result.text
    response = unwritable_host.call(
        "copied", "GET", "/", "/studies/toy", "/audit/findings", f"/sql?q={NOTES_QUERY}"
    )
    assert (response.code, "Only in the log." in response.out) == (200, True)


@pytest.mark.parametrize("unwritable_host", COMMON_CONFINEMENTS, indirect=True)
def test_plan_report_and_exports_work_with_output_on_another_disk(
    unwritable_host, source_directory, tmp_path
):
    for command in (
        ["plan", "toy.toml"],
        ["export", "-o", tmp_path / "a.zip"],
        ["report", "toy", "-o", tmp_path / "toy.html"],
        ["examples", "toy", "-o", tmp_path / "examples.csv"],
    ):
        result = unwritable_host.call("copied", *command)
        assert result.code == 0, result.text
    Lab(source_directory / "closed").ok("export", "-o", tmp_path / "b.zip")
    assert (tmp_path / "a.zip").read_bytes() == (tmp_path / "b.zip").read_bytes()


@pytest.mark.parametrize("unwritable_host", ["full disk"], indirect=True)
def test_a_sort_that_outgrows_the_cache_needs_no_disk(unwritable_host):
    numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 50000)"
    query = f"{numbers} SELECT count(DISTINCT printf('%200d', i)) AS n FROM n"
    assert unwritable_host.call("closed", "sql", query, "--format", "csv").out.split() == ["n", "50000"]


@pytest.mark.parametrize(
    ("unwritable_host", "state"), build_cases(["closed", "copied"]), indirect=["unwritable_host"]
)
def test_a_failed_write_names_the_directory_or_the_disk_and_loses_nothing(unwritable_host, state):
    expected = {
        "full disk": f"the disk mounted at {unwritable_host.disk} (0 MB free) is full",
        "quota": "the disk mounted at",
    }.get(unwritable_host.confinement, f"the directory {unwritable_host.disk / state}")
    for command in WRITE_COMMANDS:
        result = unwritable_host.call(state, *command)
        message = " ".join(result.err.split())
        assert result.code in (1, 2) and expected in message, (command, result.text)
        assert ("is read-only" in message) == ("directory" in expected), (command, message)
    assert "Only in the log." in unwritable_host.call(state, "sql", NOTES_QUERY).out
    assert unwritable_host.call(state, "audit").code == 0


@pytest.fixture
def owner_and_visitor(source_directory, tmp_path):
    """A registry as its owner opens it, and its database as a user without write permission opens it."""
    owner = Lab(shutil.copytree(source_directory / "closed", tmp_path / "lab"))
    with (
        owner.open_registry() as registry,
        mock.patch("registry.disks.describe_read_only_path", return_value="read-only."),
    ):
        registry.db.close()
        yield owner, registry.db


def add_note(owner, text):
    process = owner.spawn("note", "toy", text)
    assert process.wait() == 0, process.communicate()


def test_a_read_only_user_sees_new_writes_and_an_unlocked_read_detects_a_concurrent_write(owner_and_visitor):
    owner, visitor = owner_and_visitor
    with pytest.raises(DatabaseError, match="changed while it was read"), visitor.read():
        add_note(owner, "Second.")
    with (
        pytest.raises(DatabaseError, match="changed while it was read"),
        user_sql.stream_user_query(visitor, NOTES_QUERY),
    ):
        add_note(owner, "Third.")
    with visitor.read() as connection:
        assert len(connection.exec_driver_sql(NOTES_QUERY).all()) == 3
    with pytest.raises(DatabaseError, match="read-only"), visitor.write():
        pass


def test_a_read_only_user_keeps_a_consistent_snapshot_during_a_write(source_directory, tmp_path):
    owner = Lab(shutil.copytree(source_directory / "killed", tmp_path / "lab"))
    with (
        mock.patch("registry.disks.describe_read_only_path", return_value="read-only."),
        owner.open_registry() as registry,
    ):
        with registry.db.read() as connection:
            before = connection.exec_driver_sql(NOTES_QUERY).all()
            add_note(owner, "Second.")
            assert connection.exec_driver_sql(NOTES_QUERY).all() == before
        assert len(user_sql.fetch_user_query(registry.db, NOTES_QUERY).rows) == 2


def test_hashes_are_correct_when_their_cache_is_unwritable_or_truncated(tmp_path, monkeypatch):
    def hash_data_file():
        with hash_cache.FileHashCache() as file_hashes:
            return file_hashes.get_hash(str(tmp_path / "data"))

    (tmp_path / "data").write_bytes(content := bytes(2_000_000))
    monkeypatch.setattr(hash_cache, "_MIN_AGE_SECONDS", -1)
    monkeypatch.setenv("SEALBOOK_CACHE", str(tmp_path / "cache"))
    expected = hash_data_file()
    (cache_file,) = (tmp_path / "cache" / "hashes").iterdir()
    cache_file.write_bytes(cache_file.read_bytes()[:20])
    assert hash_data_file() == expected == hash_bytes(content)
    cache_file.unlink()
    with mock.patch.object(
        hash_cache, "create_file", side_effect=OSError(errno.ENOSPC, "No space")
    ) as create_file_mock:
        assert (hash_data_file(), create_file_mock.called) == (expected, True)
