"""Drops the connection once at every call site that uses the database, in every process.

Each transaction is also interrupted once after it has begun, and each write once just after its commit.
"""

import os
import traceback
from contextlib import contextmanager
from pathlib import Path

from registry.db.engine import database, retry
from registry.db.engine.database import Database

_PACKAGE = str(Path(database.__file__).parents[2])
_seen_call_sites = set()


def _drop_connection_once(connection, phase):
    call_site = (
        phase,
        *(
            (frame.name, frame.lineno)
            for frame in traceback.extract_stack()
            if frame.filename.startswith(_PACKAGE) and frame.filename != retry.__file__
        ),
    )
    if call_site not in _seen_call_sites:
        _seen_call_sites.add(call_site)
        with Path(os.environ["OUTAGE_LOG"]).open("a") as log:
            print(call_site, file=log)
        connection.exec_driver_sql("SELECT pg_terminate_backend(pg_backend_pid())")


def install():
    connect, read, write = Database.connection, Database.read, Database.write

    @contextmanager
    def connection(self):
        with connect(self) as active_connection:
            _drop_connection_once(active_connection, "before")
            yield active_connection

    @contextmanager
    def read_with_disconnect(self, **options):
        with read(self, **options) as active_connection:
            _drop_connection_once(active_connection, "during")
            yield active_connection

    @contextmanager
    def write_with_disconnects(self, **options):
        with write(self, **options) as active_connection:
            _drop_connection_once(active_connection, "during")
            yield active_connection
        with connect(self) as active_connection:
            _drop_connection_once(active_connection, "after")

    Database.connection, Database.read, Database.write = (
        connection,
        read_with_disconnect,
        write_with_disconnects,
    )
    retry.RETRY_INTERVAL_SECONDS = 0
