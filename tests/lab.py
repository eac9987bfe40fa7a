"""A registry in a temporary project directory, driven through the command line as a user would."""

import contextlib
import io
import json
import os
import sqlite3
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import registry
from registry.cli.app import run_cli
from registry.db.engine.location import resolve_database_location
from registry.execution.devices import discovery
from registry.handle import Registry
from tests.process_caches import get_cached_command


@dataclass(frozen=True)
class CliResult:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err


class Lab:
    """A project directory with its registry. `db` is a Postgres URL, or None for SQLite."""

    def __init__(self, directory, db=None):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.is_postgres = db is not None
        self.db = db or str(self.directory / ".sealbook" / "registry.db")
        self.store = self.directory / ".sealbook" / "artifacts"
        self.env = {"SEALBOOK_DB": self.db} | ({"SEALBOOK_STORE": str(self.store)} if db else {})

    def call(self, *args):
        """Run a command in this process, which avoids the start-up time. Stages still run in workers."""
        out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", newline=""), io.StringIO()
        discovery.list_gpus.cache_clear()  # a new process would ask nvidia-smi again
        with (
            mock.patch.dict(os.environ, self.env),
            mock.patch("typer.main.get_command", get_cached_command),
            contextlib.chdir(self.directory),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            code = run_cli([str(arg) for arg in args])
        out.seek(0)
        return CliResult(code, out.read(), err.getvalue())

    def ok(self, *args):
        """Run a command, assert that it succeeds, and return its standard output."""
        result = self.call(*args)
        assert result.code == 0, result.text
        return result.out

    def json(self, *args):
        return json.loads(self.ok(*args, "--format", "json"))

    def spawn(self, *args, **options):
        """Start a command in a subprocess, and return the `Popen`."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [sys.executable, "-P", "-m", "registry", *map(str, args)]
        return subprocess.Popen(command, cwd=self.directory, env=os.environ | self.env, **(pipes | options))

    def sql(self, query, **params):
        with mock.patch.dict(os.environ, self.env), registry.connect(self.db) as reader:
            return reader.sql(query, **params)

    def column(self, query, **params):
        return [next(iter(row.values())) for row in self.sql(query, **params)]

    def write(self, name, content):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(content))
        return path

    def edit(self, name, old, new):
        path = self.directory / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    @contextlib.contextmanager
    def open_registry(self):
        with mock.patch.dict(os.environ, self.env):
            opened_registry = Registry.open_or_create(resolve_database_location(self.db))
        with contextlib.closing(opened_registry.db):
            yield opened_registry

    def client(self):
        """Return a raw database connection in autocommit mode, which bypasses Sealbook."""
        if not self.is_postgres:
            return contextlib.closing(sqlite3.connect(self.db, isolation_level=None, timeout=60))
        import psycopg

        return psycopg.connect(self.db, autocommit=True)


def wait_until(condition, timeout=60):
    """Poll `condition` until it returns a true value, and return that value. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.05)
    return value
