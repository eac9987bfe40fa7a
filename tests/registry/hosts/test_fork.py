"""A forked child uses the store and the database that its parent has already used."""

import os
import subprocess
import sys

from tests.registry.hosts.confined import ROOT

# The child ends with `sys.exit`, so that the finalizers of the clients that it inherited run too.
SCRIPT = """
import os, sys
from registry.handle import Registry
from registry.db.engine.location import resolve_database_location

def use_registry(name):
    with registry.db.write() as connection:
        connection.exec_driver_sql(f"INSERT INTO setting VALUES ('test-{name}', '')")
    registry.store.volume.write(f"test/{name}", [name.encode(), b" wrote"])
    print(registry.store.volume.read("test/before").decode(), flush=True)

registry = Registry.open_or_create(resolve_database_location())
use_registry("before")
if (pid := os.fork()) == 0:
    use_registry("child")
    sys.exit()
assert os.waitpid(pid, 0)[1] == 0
use_registry("after")
print(registry.store.volume.read("test/child").decode())
"""


def check_forked_child(lab):
    command = [sys.executable, "-c", SCRIPT]
    completed_process = subprocess.run(
        command, cwd=ROOT, env=os.environ | lab.env, capture_output=True, text=True
    )
    assert completed_process.stdout.splitlines() == ["before wrote"] * 3 + ["child wrote"], (
        completed_process.stderr
    )
    assert "Traceback" not in completed_process.stderr
    assert lab.column("SELECT count(*) FROM setting WHERE name LIKE 'test-%'") == [3]


def test_a_forked_child_and_its_parent_use_s3_and_postgres(remote_lab):
    check_forked_child(remote_lab)


def test_a_forked_child_and_its_parent_use_sftp_and_sqlite(lab, sftp):
    lab.env |= sftp.env | {"SEALBOOK_STORE": f"{sftp.url}/fork"}
    check_forked_child(lab)
