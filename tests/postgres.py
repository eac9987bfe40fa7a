"""A temporary Postgres server and a PgBouncer for it, on the loopback interface."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.lab import wait_until

UNPRIVILEGED_USER = "nobody" if os.geteuid() == 0 else None  # neither program runs as root


def find_binaries():
    """Return the directory that contains `initdb`, or None."""
    directories = [Path(initdb_path).parent] if (initdb_path := shutil.which("initdb")) else []
    if shutil.which("pg_config"):
        directories.append(Path(subprocess.check_output(["pg_config", "--bindir"], text=True).strip()))
    directories += sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    return next((directory for directory in directories if (directory / "initdb").exists()), None)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Postgres:
    """A temporary server. Only the user "sealbook" needs no password. `durable` keeps fsync on."""

    def __init__(self, binaries, durable=False):
        self._binaries, self._durable = binaries, durable
        self._names = itertools.count()
        self.port = find_free_port()

    def __enter__(self):
        self._directory = Path(tempfile.mkdtemp(prefix="sealbook-postgres-"))
        if UNPRIVILEGED_USER:
            shutil.chown(self._directory, UNPRIVILEGED_USER)
        self._run("initdb", "--username=sealbook", "--encoding=UTF8", "--no-locale", "--no-sync")
        rules = "host all sealbook 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        (self._directory / "pg_hba.conf").write_text(rules)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._directory)

    def start(self):
        settings = (
            f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c max_connections=200"
        )
        if not self._durable:
            # Autovacuum would visit each of some hundred finished databases once a minute.
            settings += " -c fsync=off -c autovacuum=off"
        self._run("pg_ctl", "start", "--wait", "--log", self._directory / "log", "-o", settings)

    def stop(self, mode="immediate"):
        self._run("pg_ctl", "stop", "--wait", "--mode", mode)

    def url(self, database="postgres"):
        return f"postgresql://sealbook@127.0.0.1:{self.port}/{database}"

    def execute(self, statement):
        import psycopg

        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(statement)

    def create(self, template="template1"):
        """Create a database as a copy of `template`, which is empty by default, and return its URL."""
        name = f"lab{next(self._names)}"
        # Since Postgres 15 the default strategy logs every page, which takes twice as long.
        strategy = "STRATEGY FILE_COPY" if int((self._directory / "PG_VERSION").read_text()) >= 15 else ""
        self.execute(f"CREATE DATABASE {name} TEMPLATE {template} {strategy}")
        return self.url(name)

    def _run(self, program, *args):
        command = [self._binaries / program, "--pgdata", self._directory, *args]
        process = subprocess.run(
            command, user=UNPRIVILEGED_USER, cwd=self._directory, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stdout + process.stderr


def find_pgbouncer():
    return shutil.which("pgbouncer", path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"]))


class PgBouncer:
    """A transaction-mode pooler that uses its `sessions` round-robin, so that clients change session."""

    def __init__(self, program, server, sessions):
        self._program, self._server, self._sessions = program, server, sessions
        self.port = find_free_port()

    def __enter__(self):
        self._directory = Path(tempfile.mkdtemp(prefix="sealbook-pgbouncer-"))
        (self._directory / "users").write_text('"sealbook" ""\n')
        (self._directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\nserver_round_robin = 1\n"
            f"default_pool_size = {self._sessions}\nquery_wait_timeout = 60\n"
        )
        if UNPRIVILEGED_USER:
            shutil.chown(self._directory, UNPRIVILEGED_USER)
        with (log := self._directory / "log").open("w") as output:
            self._process = subprocess.Popen(
                [self._program, "pgbouncer.ini"], user=UNPRIVILEGED_USER, cwd=self._directory, stderr=output
            )
        wait_until(lambda: "process up" in log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, log.read_text()
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._directory)

    def to_pooled_url(self, url):
        return url.replace(f":{self._server.port}/", f":{self.port}/")
