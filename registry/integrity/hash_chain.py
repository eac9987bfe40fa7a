"""Verification of the ledger's hash chain, and of table rows against the digests in its events."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection, Table

from registry import progress
from registry.db import integrity, schema
from registry.db.engine import bulk
from registry.display import format_count
from registry.formats.events import GENESIS_HASH, RowHasher, hash_event
from registry.integrity.checks import Check, Problem


class LedgerVerifier:
    """Verifies the ledger's hash chain, and the table rows that each ledger event wrote.

    Each event stores the previous event's hash, and a digest of the rows that it wrote to each table. The
    ledger may be damaged, so no method assumes that a stored value has its column's type.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._event_labels: dict[int, str] = {}
        self._digests: dict[str, dict[int, Any]] = defaultdict(dict)  # by table, and then by event
        self.hashes: list[str] = []

    def check_events(self) -> Check:
        """Check that each event matches its hash and follows the previous event, and return the result.

        Call this first: it collects the event hashes and row digests that the other checks use.
        """
        check, columns = Check("Ledger", "events"), schema.event.columns.keys()
        previous_id, previous_hash = 0, GENESIS_HASH
        for values in integrity.stream_table_rows(self._connection, schema.event):
            event = dict(zip(columns, values, strict=True))
            name = self._event_labels[event["id"]] = (
                f"event {event['id']} ({event['kind']} {event['subject']})"
            )
            if not self._load_and_verify_event(event):
                check.problems.append(Problem(f"{name} has been changed", frozenset([event["id"]])))
            elif event["id"] != previous_id + 1:
                check.problems.append(
                    Problem(f"the event before {name} is missing", frozenset([previous_id + 1]))
                )
            elif event["previous"] != previous_hash:
                check.problems.append(
                    Problem(f"{name} does not follow event {previous_id}", frozenset([previous_id]))
                )
            previous_id = event["id"] if isinstance(event["id"], int) else previous_id
            previous_hash = event["sha256"]
            self.hashes.append(str(previous_hash))
        check.count = len(self.hashes)
        if not self.hashes:
            check.problems.append(Problem("the ledger is empty"))
        return check

    def check_head(self, head: str) -> Check:
        """Check that the hash of some event starts with `head`, a hash that was saved outside the registry.

        Later events may follow that event. Requires a previous call of `check_events`.
        """
        check = Check("Kept head", "events up to it")
        check.count = next((i + 1 for i, digest in enumerate(self.hashes) if digest.startswith(head)), 0)
        if not check.count:
            check.problems.append(Problem(f"{head} is not in the ledger: it was shortened or rewritten"))
        return check

    def check_rows(self, version_ids: Collection[int] | None = None) -> Check:
        """Check that table rows match the digests stored in the ledger events that wrote them.

        `check_events` must have been called first.

        Args:
            version_ids: If given, the tables of job outputs are checked only for these study versions.
        """
        check, connection = Check("Rows", "rows"), self._connection
        commits = set() if version_ids is None else integrity.get_commit_event_ids(connection, version_ids)
        expected = {
            table: {
                event: digest
                for event, digest in self._digests[table.name].items()
                if version_ids is None or table not in schema.OUTPUT_TABLES or event in commits
            }
            for table in schema.SCIENTIFIC_TABLES
        }
        total = sum(count for digests in expected.values() for count, _ in digests.values())
        with progress.track_task("Checking rows", total, "rows") as task:
            for table, digests in expected.items():
                verify = partial(self._verify_rows, check, task, table, digests)
                if version_ids is None or table not in schema.OUTPUT_TABLES:
                    verify(integrity.stream_table_rows(connection, table))
                else:
                    # Rows selected by event arrive in stored order and need no sorting. A row that was
                    # inserted under another event is then detected by the row count.
                    count = verify(integrity.stream_event_rows(connection, table, commits))
                    if count != integrity.count_version_rows(connection, table, version_ids):
                        verify(
                            integrity.stream_job_rows_excluding_events(
                                connection, table, version_ids, commits
                            )
                        )
                for event, digest in digests.items():
                    check.problems.append(self._build_row_mismatch_problem(table, event, -digest[0], {}))
        # The ledger does not cover leases, but a forged one would show forged curves as live.
        for job_id in integrity.find_jobs_with_orphaned_leases(connection):
            check.problems.append(
                Problem(f"job {job_id} has a lease but no attempt", jobs=frozenset([job_id]))
            )
        return check

    def _verify_rows(
        self,
        check: Check,
        task: progress.Task,
        table: Table,
        expected: dict[int, Any],
        rows: integrity.RawRows,
    ) -> int:
        """Compare `rows` of `table` with their recorded digests, and return the number of rows.

        Args:
            check: Receives the row count, and a problem for each mismatch.
            task: The progress bar to advance.
            expected: The recorded row count and digest, by ledger event ID. Each entry is removed when used.
            rows: The rows, grouped by the ID of the event that wrote them.
        """
        initial_count, types = check.count, schema.get_column_types(table)
        owner_columns = {name: index for index, name in enumerate(types) if name in ("job_id", "version_id")}
        for event, group in groupby(rows, key=itemgetter(0)):
            rows_hash, owners = RowHasher(types), {name: set[Any]() for name in owner_columns}
            for columns in bulk.iter_column_batches(group):
                rows_hash.add_batch(columns)
                task.advance(len(columns[0]))
                for name, index in owner_columns.items():
                    owners[name].update(columns[index])
            check.count += rows_hash.count
            count, digest = expected.pop(event, (0, None))
            if rows_hash.count != count or not self._matches_digest(table, event, rows_hash, digest):
                check.problems.append(
                    self._build_row_mismatch_problem(table, event, rows_hash.count - count, owners)
                )
        return check.count - initial_count

    def _matches_digest(self, table: Table, event: int, rows_hash: RowHasher, digest: object) -> bool:
        with suppress(TypeError, ValueError):  # a value that no commit could have written
            return (
                rows_hash.compute_hash(partial(integrity.stream_event_column, self._connection, table, event))
                == digest
            )
        return False

    def _load_and_verify_event(self, event: dict[str, Any]) -> bool:
        """Remember the row digests stored in the ledger `event`, and return whether its hash is valid."""
        try:
            for table, digest in json.loads(event["digests"]).items():
                self._digests[table][event["id"]] = [int(digest[0]), digest[1]]
            return bool(hash_event(event) == event["sha256"])
        except (TypeError, ValueError, LookupError, AttributeError):
            return False

    def _build_row_mismatch_problem(
        self, table: Table, event: Any, extra_row_count: int, owners: Mapping[str, Iterable[Any]]
    ) -> Problem:
        count = format_count(abs(extra_row_count), "row")
        change = (
            f"{count} added to"
            if extra_row_count > 0
            else f"{count} removed from"
            if extra_row_count
            else "a row changed in"
        )
        owner = self._event_labels.get(event, f"event {event}, which is not in the ledger")

        def collect_ids(column: str) -> frozenset[int]:
            return frozenset(id_ for id_ in owners.get(column, ()) if isinstance(id_, int))

        events = frozenset([event] if isinstance(event, int) else [])
        return Problem(
            f"{change} table {table.name}, under {owner}",
            events,
            collect_ids("job_id"),
            collect_ids("version_id"),
        )


def find_ledger_problems(connection: Connection) -> list[Problem]:
    """Return the problems in the ledger's hash chain.

    If the chain has none, return the mismatches between table rows and the ledger's digests of them.
    """
    verifier = LedgerVerifier(connection)
    return verifier.check_events().problems or verifier.check_rows().problems
