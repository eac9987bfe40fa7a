"""The audit checks that recompute the stored summary numbers of job outputs, such as accuracies."""

import json
from collections.abc import Collection, Iterator
from functools import lru_cache, partial
from itertools import groupby
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection, Table

from registry.db.outputs.certificates import get_job_context, get_split_size
from registry.db.outputs.rows import OutputRow, list_output_rows, stream_output_rows
from registry.formats.arrays import Arrays, decode_arrays
from registry.handle import Registry
from registry.integrity.checks import Check, Problem, passes_check
from registry.job import kinds
from registry.job.rechecks import CERTIFICATES, Recheck


class _StoredEvidence:
    """A reader of the stored rows, arrays and data splits from which the audit recomputes job outputs.

    It implements the interface `RecheckData`, and caches the most recently read rows and split.
    """

    def __init__(
        self, registry: Registry, connection: Connection, unreadable: Collection[str] | None
    ) -> None:
        self._registry, self._connection, self._unreadable = registry, connection, unreadable
        # A certificate is checked against three tables, and a job may have many.
        self._rows = lru_cache(maxsize=3)(partial(list_output_rows, connection))
        self._split = lru_cache(maxsize=1)(self.load_arrays)
        self.has_unreadable_split = False

    def load_arrays(self, sha256: str) -> Arrays:
        return decode_arrays(self._registry.store.get_buffer(sha256))

    def list_rows(self, table: Table, job_id: int) -> list[OutputRow]:
        return self._rows(table, job_id)

    def get_context(self, job_id: int) -> dict[str, Any]:
        context: dict[str, Any] = json.loads(get_job_context(self._connection, job_id))
        return context

    def get_split_size(self, sha256: str) -> int:
        return get_split_size(self._connection, sha256)

    def load_split(self, sha256: str) -> Arrays | None:
        if self._unreadable is None or sha256 in self._unreadable:
            self.has_unreadable_split = True
            return None
        return self._split(sha256)


def check_output_statistics(
    registry: Registry,
    connection: Connection,
    version_ids: Collection[int],
    unreadable: Collection[str] | None,
) -> list[Check]:
    """Recompute the summary numbers, such as accuracies, that the jobs of the study versions stored.

    Args:
        unreadable: The hashes of stored files that cannot be read. Rows that were computed from those files
            are skipped. None means that no stored file can be read.

    Returns:
        One `Check` for each category of output, such as "Scores", with the mismatches that it found.
    """
    checks: dict[str, Check] = {}
    evidence = _StoredEvidence(registry, connection, unreadable)
    for kind in kinds.ALL:
        if (recheck := kind.recheck) is None or (recheck.arrays_column and unreadable is None):
            continue
        check = checks.setdefault(recheck.title, Check(recheck.title, "recomputed"))
        for rows in _group_rows(recheck, stream_output_rows(connection, kind.table, version_ids)):
            if recheck.arrays_column and rows[0][recheck.arrays_column] in (unreadable or ()):
                continue
            check.count += len(rows)
            if not passes_check(partial(recheck.verify_rows, evidence, rows)):
                description = recheck.failure_message.format(table=kind.table.name, **rows[0])
                check.problems.append(Problem(description, jobs=frozenset([rows[0]["job_id"]])))
    if evidence.has_unreadable_split:
        checks[CERTIFICATES.title].skipped = "the size of a class whose split cannot be read"
    return list(checks.values())


def _group_rows(recheck: Recheck, rows: Iterator[OutputRow]) -> Iterator[list[OutputRow]]:
    if recheck.arrays_column is None:
        return ([row] for row in rows)
    return (list(group) for _, group in groupby(rows, itemgetter("job_id", recheck.arrays_column)))
