import shutil
import sqlite3
from types import SimpleNamespace
from urllib.parse import quote

import psutil

from tests.lab import Lab
from tests.registry import toy

CANARY = "canary-7Q"
COMMANDS = [
    ["plan", "toy.toml"],
    ["run", "toy.toml", "--open", "--max-jobs", "1"],
    ["studies"],
    ["status"],
    ["results", "toy"],
    ["audit"],
    ["why", "1"],
    ["sql", "SELECT * FROM results"],
    ["budget", "set", "cloud", "--cap", "1", "--hourly", "1"],
    ["budget", "meter", "cloud", "0"],
    ["budget", "show"],
    ["export", "-o", "all.sealbook"],
    ["report", "toy", "-o", "toy.html"],
    ["examples", "toy", "-o", "examples.csv"],
    ["upgrade"],
]


def create_owned_database(postgres, user, password):
    name = postgres.create().rpartition("/")[2]
    postgres.execute(f"""CREATE ROLE "{user}" LOGIN PASSWORD '{password}'""")
    postgres.execute(f'ALTER DATABASE {name} OWNER TO "{user}"')
    return f"127.0.0.1:{postgres.port}/{name}"


def test_a_password_is_in_no_output_row_or_file(postgres, tmp_path, capfd):
    address = create_owned_database(postgres, "keeper", CANARY)
    lab = toy.write_study(Lab(tmp_path, f"postgresql://keeper:{CANARY}@{address}"))
    outputs = [lab.ok(*command) for command in COMMANDS]
    outputs += [
        lab.call("sql", "SELECT nothing").text,
        lab.call("run", toy.write_one_stage(lab, "1 / 0")).text,
    ]
    for url in (
        f"postgresql://nobody:{CANARY}@{address}",
        f"postgresql://keeper:{CANARY}@{address}_missing",
        f"postgresql://nobody@{address}?password={CANARY}",
        f"postgresql://keeper:{CANARY}@127.0.0.1:port/db",
        f"postgresql://keeper:x@{CANARY}@{address}",
        f"postgresql:/keeper:{CANARY}@{address}",
        f"mysql://keeper:{CANARY}@{address}",
        f"host=127.0.0.1 password={CANARY}",
    ):
        for command in COMMANDS:
            result = lab.call("--db", url, *command)
            assert result.code in (1, 2), (url, command)
            outputs.append(result.text)
    with lab.client() as client:
        for (table,) in client.execute(
            "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
        ).fetchall():
            outputs.append(str(client.execute(f"SELECT * FROM {table}").fetchall()))
    outputs += [path.read_bytes().decode("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    assert [text for text in (*outputs, *capfd.readouterr()) if CANARY in text] == []


def test_special_characters_in_users_and_passwords_reach_the_intended_database(postgres, tmp_path):
    address = create_owned_database(postgres, "lab@team", "p%/x")
    lab = toy.write_study(Lab(tmp_path, f"postgres://lab%40team:{quote('p%/x', safe='')}@{address}"))
    for command in COMMANDS:
        lab.ok(*command)
    assert lab.sql("SELECT current_user, count(*) FROM results") == [{"current_user": "lab@team", "count": 3}]
    del lab.env["SEALBOOK_STORE"]  # The database has recorded the store's URL.
    lab.ok("audit")


def test_special_characters_in_file_names_reach_the_intended_database(lab):
    name = "new folder/50% done?#é [1]%20.db"
    toy.write_study(lab)
    for command in COMMANDS:
        lab.ok("--db", name, *command)
    assert len(lab.json("--db", f"sqlite:///{lab.directory / name}", "results", "toy")) == 3
    assert list(lab.directory.rglob("*.db")) == [lab.directory / name]


def test_the_nearest_registry_above_is_used_and_may_be_moved(lab, inline_jobs):
    toy.write_study(lab).ok("run", "toy.toml")
    shutil.copytree(lab.directory / ".sealbook", lab.directory / "moved" / ".sealbook")
    shutil.rmtree(lab.directory / ".sealbook")
    below = Lab(lab.directory / "moved" / "deep" / "below")
    below.env = {}
    assert "clean" in below.ok("audit", "toy")


def test_sqlite_on_a_network_mount_is_refused_before_any_write(lab, monkeypatch):
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=str(lab.directory), fstype="nfs4"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    result = toy.write_study(lab).call("run", "toy.toml")
    assert result.code == 3
    assert all(words in result.err for words in (f"network mount {lab.directory} (nfs4)", "Postgres"))
    assert not (lab.directory / ".sealbook").exists()


def test_a_new_postgres_registry_requires_a_store(postgres, tmp_path):
    lab = toy.write_study(Lab(tmp_path, postgres.create()))
    del lab.env["SEALBOOK_STORE"]
    result = lab.call("run", "toy.toml")
    assert (result.code, "SEALBOOK_STORE" in result.err) == (2, True)


def test_a_file_that_is_not_a_registry_is_not_modified(lab):
    notes = lab.write("notes.txt", "These are my notes, and they are not a database.\n" * 30)
    result = toy.write_study(lab).call("--db", notes, "run", "toy.toml")
    assert (result.code, "not a SQLite database" in result.err) == (2, True)
    assert notes.read_text().count("notes") == 30


def test_an_old_sqlite_is_refused_by_every_command_before_any_write(lab, monkeypatch):
    existing = toy.write_study(Lab(lab.directory / "existing"))
    existing.ok("budget", "set", "cloud", "--cap", "1", "--hourly", "1")
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 37, 2))
    for result in (
        toy.write_study(lab).call("run", "toy.toml"),
        *(existing.call(*command) for command in COMMANDS),
    ):
        assert (result.code, "SQLite 3.37.2, and a registry needs 3.38" in result.err) == (2, True)
    assert not (lab.directory / ".sealbook").exists()


def test_an_old_sqlite_does_not_keep_a_postgres_registry_from_importing(postgres, lab, monkeypatch):
    lab.ok("budget", "set", "cloud", "--cap", "1", "--hourly", "1")
    lab.ok("export", "-o", "a.zip")
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 37, 2))
    assert "imported" in Lab(lab.directory / "other", postgres.create()).ok("import", lab.directory / "a.zip")
