"""Runs every integrity check on a registry, and reports the problems and the results that they affect."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from sqlalchemy import Connection

from registry import progress
from registry.audit import remarks
from registry.audit.claims import check_claims
from registry.audit.figures import check_output_statistics
from registry.audit.retroactive_reasons import check_retroactive_reasons
from registry.audit.standing import check_standing
from registry.db.reporting.lineage import list_dependent_results
from registry.db.seal import recovered_openings
from registry.db.studies.versions import list_version_ids
from registry.errors import RefusedError
from registry.handle import Registry
from registry.integrity import rollback_detection, schema_objects
from registry.integrity.checks import Check, Problem
from registry.integrity.freezes import check_freezes
from registry.integrity.hash_chain import LedgerVerifier
from registry.integrity.stored_files import check_stored_files

_MAX_TRACED_PROBLEMS = 200


@dataclass(frozen=True)
class AuditReport:
    """The result of verifying a registry's stored data.

    Attributes:
        checks: The checks that ran, each with the problems that it found.
        head: The hash of the newest event in the ledger.
        affected: For each problem, the names and IDs of the results that depend on the faulty data.
        remarks: Informational messages. The list is filled only if no check found a problem.
    """

    checks: list[Check]
    head: str = ""
    # the results that each problem affects
    affected: dict[Problem, list[str]] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[Problem]:
        """The problems of all checks."""
        return [problem for check in self.checks for problem in check.problems]


def run_audit(
    registry: Registry, study: str | None = None, *, head: str | None = None, quick: bool = False
) -> AuditReport:
    """Verify the stored data of `registry`, or only of the study named `study`, and return a report.

    Even for one study, every ledger event is verified, because the standing of a study's results depends on
    what other studies did.

    Args:
        head: The hash of an event that the ledger must still contain. The user saved this hash earlier, to
            detect a ledger that was truncated or rewritten.
        quick: If True, job output rows are compared with their hashes in the ledger only for `study`. If
            False, the output rows of all studies are compared.
    """
    with registry.db.read() as connection, progress.track_task("Auditing"):
        if missing := schema_objects.find_missing_relations(connection):
            return AuditReport([Check("Guards", "triggers and views", problems=missing)])
        versions = _filter_integer_ids(list_version_ids(connection, study))
        verifier = LedgerVerifier(connection)
        checks = [verifier.check_events()]
        if head:
            checks.append(verifier.check_head(head))
        checks += [
            verifier.check_rows(versions if quick else None),
            schema_objects.check_schema_objects(connection),
        ]
        unreadable: set[str] | None
        try:
            files, unreadable = check_stored_files(connection, registry.store, versions)
        except RefusedError as error:  # the store belongs to another registry
            files, unreadable = Check("Stored files", "files", problems=[Problem(str(error))]), None
        checks += [files, *check_output_statistics(registry, connection, versions, unreadable)]
        checks.append(check_freezes(connection, versions))
        if unreadable is not None:
            checks.append(check_standing(connection, registry.store, versions))
            checks.append(check_claims(connection, registry.store, versions))
            checks.append(
                rollback_detection.check_openings(
                    connection, registry.store, registry.id, with_files=not study
                )
            )
            checks.append(check_retroactive_reasons(connection, registry.store, versions))

        report = AuditReport(checks, verifier.hashes[-1] if verifier.hashes else "")
        report.affected.update(
            {
                problem: _list_affected_results(connection, problem)
                for problem in report.problems[:_MAX_TRACED_PROBLEMS]
            }
        )
        if not report.problems:
            report.remarks.extend(_describe_rollbacks(connection, versions if study else None))
            report.remarks.extend(remarks.describe_missing_primary_results(connection, versions))
            report.remarks.extend(remarks.describe_shared_splits(connection, registry.store, versions))
            report.remarks.extend(remarks.describe_package_drift(connection, versions))
    return report


def _describe_rollbacks(connection: Connection, versions: Collection[int] | None) -> Iterator[str]:
    rows = (
        recovered_openings.list_recovered_openings_and_looks(connection)
        if versions is None
        else recovered_openings.list_recovered_records_for_versions(connection, versions)
    )
    for event_rows in rollback_detection.group_by_event(rows):
        description = rollback_detection.describe_opening(event_rows)
        yield f"The database had forgotten {description}, which is back on record."


def _list_affected_results(connection: Connection, problem: Problem) -> list[str]:
    if not (problem.events or problem.jobs or problem.versions):
        return []
    events, jobs, versions = map(_filter_integer_ids, (problem.events, problem.jobs, problem.versions))
    return [
        f"{result.name} (#{result.id})"
        for result in list_dependent_results(connection, events, jobs, versions)
    ]


def _filter_integer_ids(ids: Iterable[object]) -> list[int]:
    """Return the integers among `ids`. On SQLite, a damaged row can hold any type in an ID column."""
    return [id_ for id_ in ids if isinstance(id_, int)]
