"""Adds reasons why an opening's results are exploratory, when they are discovered after the opening.

The opening's own record is not modified. It can have missed a reason because another study's files were
unreadable, because a concurrent ledger event came too late to be compared, or because a database rollback had
erased an earlier opening.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import Connection

from registry.db.seal import openings
from registry.db.seal.caveats import CaveatRow, find_versions_with_caveats, list_caveat_rows, record_caveats
from registry.db.seal.recovered_openings import list_recovered_splits
from registry.db.studies.jobs import get_version_job_ids
from registry.db.studies.versions import get_version_splits, list_study_rows, list_version_ids
from registry.errors import CheckError
from registry.handle import Registry
from registry.model.caveats import RETROACTIVE_REASON_BY_REASON, Caveat, Reason, Remark, parse_reason_text
from registry.model.job_graph import JobSpec
from registry.model.version import Version
from registry.seal import snapshot_cache
from registry.seal.caveats import at_commit, at_opening
from registry.splits.overlap.comparison import create_split_comparer
from registry.store.store import Store
from registry.studies import versions

_INCOMPLETE_COMPARISON_REMARKS = (Remark.NOT_COMPARED, Remark.OVERTAKEN)


@dataclass(frozen=True)
class MissingReason:
    """A reason why some held-out results are exploratory, which is not yet recorded in the database.

    Attributes:
        version: The opened study version that the results belong to.
        reason: The reason, such as an earlier opening of the same examples.
        job_ids: The held-out jobs whose results are affected.
    """

    version: Version
    reason: Caveat
    job_ids: Sequence[int]


def find_missing_reasons(
    connection: Connection, store: Store, candidate_ids: Collection[int]
) -> Iterator[MissingReason]:
    """Yield the unrecorded reasons why results of the study versions `candidate_ids` are exploratory.

    Only opened versions are examined. Their splits are compared with other splits again, so the result
    depends on which files in `store` are readable now.
    """
    incomplete_ids = find_versions_with_caveats(connection, candidate_ids, _INCOMPLETE_COMPARISON_REMARKS)
    last_recovery_event = max((row.event for row in list_recovered_splits(connection)), default=0)
    for version_id in candidate_ids if last_recovery_event else incomplete_ids:
        event = openings.get_opening_event_id(connection, version_id)
        if event and (version_id in incomplete_ids or event < last_recovery_event):
            version = versions.load_version(connection, version_id)
            try:
                yield from _list_missing_reasons(
                    connection, store, version, event, version_id in incomplete_ids
                )
            except CheckError:  # the version's files are unreadable, which the audit's file check reports
                continue


def record_missing_reasons(registry: Registry, study: str | None = None) -> list[MissingReason]:
    """Find, record and return the unrecorded reasons why opened results of `study` are exploratory.

    If `study` is None, all studies are examined. The reasons can lower a result's standing, so the caller
    must recompute the verdicts afterwards.
    """
    store = registry.store
    missing_reasons = registry.db.read_with_retry(
        lambda connection: list(find_missing_reasons(connection, store, list_version_ids(connection, study)))
    )

    def insert_missing_caveat_rows(connection: Connection) -> None:
        for missing in missing_reasons:
            rows = list_caveat_rows(connection, [missing.version.id])  # another process may have come first
            recorded_job_ids = {row.job_id for row in rows if row.kind == missing.reason.kind}
            by_job = {
                job_id: [missing.reason] for job_id in missing.job_ids if job_id not in recorded_job_ids
            }
            record_caveats(connection, f"{missing.version.label}: in hindsight", missing.version.id, by_job)

    if missing_reasons:
        registry.db.write_with_retry(insert_missing_caveat_rows)
    return missing_reasons


def get_remark_facts(rows: Sequence[CaveatRow], kind: Remark) -> dict[str, int | str]:
    """Return the details that were recorded with an opening's remark of type `kind`, or {} if it has none.

    A remark is an informational note on a held-out result. Only the first matching row is read, so `kind`
    must be a type of remark that an opening records identically for all of its jobs.

    Args:
        rows: The database rows of the notes on the opening's jobs. Each holds its details as JSON in `facts`.
    """
    return next((json.loads(row.facts) for row in rows if row.kind == kind), {})


def _list_missing_reasons(
    connection: Connection, store: Store, version: Version, event: int, was_incomplete: bool
) -> list[MissingReason]:
    recorded_kinds: dict[int, set[str]] = {
        clearance.job_id: {reason.kind for reason in parse_reason_text(clearance.reasons)}
        for clearance in openings.list_study_clearances(connection, version.study)
        if clearance.version_id == clearance.opened_version_id == version.id
    }
    for row in list_caveat_rows(connection, [version.id]):
        recorded_kinds[row.job_id].add(row.kind)
    ids = get_version_job_ids(connection, version.id)
    jobs = {ids[job.key]: job for job in version.jobs if ids[job.key] in recorded_kinds}
    expected = list(_find_recovered_opening_reasons(connection, store, version, jobs, event))
    if was_incomplete:
        expected += _recompute_reasons(connection, store, version, jobs, event)
    missing = defaultdict(set)
    for job_id, kind in expected:
        if (retroactive_kind := RETROACTIVE_REASON_BY_REASON.get(kind)) and recorded_kinds[job_id].isdisjoint(
            [kind, retroactive_kind]
        ):
            missing[retroactive_kind].add(job_id)
    return [
        MissingReason(version, Caveat.from_facts(kind), sorted(job_ids)) for kind, job_ids in missing.items()
    ]


def _recompute_reasons(
    connection: Connection, store: Store, version: Version, jobs: dict[int, JobSpec], event: int
) -> list[tuple[int, Reason]]:
    splits = {split for job in jobs.values() for split in job.exposed}
    context = at_opening.build_opening_context(
        connection, create_split_comparer(store), version, splits, event
    )
    job_caveats = [
        (job_id, caveat) for job_id, job in jobs.items() for caveat in context.list_caveats(job.exposed)
    ]
    with suppress(CheckError):  # a snapshot is lost
        lookup = snapshot_cache.make_snapshot_lookup(connection, store)
        by_job = at_commit.compute_attempt_caveats(
            connection, lookup, version.id, jobs, context.prior_openings
        )
        job_caveats += [(job_id, caveat) for job_id, caveats in by_job.items() for caveat in caveats]
    return [(job_id, caveat.kind) for job_id, caveat in job_caveats if isinstance(caveat.kind, Reason)]


def _find_recovered_opening_reasons(
    connection: Connection, store: Store, version: Version, jobs: dict[int, JobSpec], event: int
) -> Iterator[tuple[int, Reason]]:
    """Yield a (job ID, reason) pair for each job whose held-out examples an erased opening had revealed.

    An erased opening is one that a database rollback removed. Only those that happened before the opening of
    `version`, but were restored after it, are considered. The ledger lists them in the order of their
    restoration, so timestamps are compared. The reason is always `Reason.RECALLED`.

    Args:
        jobs: The held-out jobs of `version`, by ID.
        event: The ID of the ledger event that opened `version`.
    """
    (row,) = (row for row in list_study_rows(connection, version.study) if row.version == version.number)
    earlier = [
        split
        for split in list_recovered_splits(connection)
        if split.event > event and split.opened_at < str(row.opened_at)
    ]
    comparer, splits = create_split_comparer(store), get_version_splits(connection, version.id)
    for name in {split for job in jobs.values() for split in job.exposed}:
        if any(
            comparer.match_examples_in_splits(
                splits[name], earlier, version.protocol.exact, opened=True
            ).values()
        ):
            yield from ((job_id, Reason.RECALLED) for job_id, job in jobs.items() if name in job.exposed)
