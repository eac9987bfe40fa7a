"""Opens a study version's held-out splits.

The freeze is verified, the budget is checked and the opening is recorded before any job uses the data.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from sqlalchemy import Connection

from registry.attempts import budgets
from registry.attempts.writers import FileWriterIndex
from registry.db.seal import openings
from registry.db.seal.caveats import record_caveats
from registry.db.seal.openings import Clearance, NewOpening
from registry.db.seal.snapshots import SnapshotPhase
from registry.db.studies.jobs import get_version_job_ids
from registry.errors import RefusedError
from registry.handle import Registry
from registry.integrity.freezes import check_freezes
from registry.integrity.hash_chain import LedgerVerifier
from registry.integrity.stored_files import check_stored_files
from registry.model.caveats import Caveat, parse_reason_text
from registry.model.job_graph import JobSpec
from registry.model.project import Project
from registry.model.study_state import StudyAction
from registry.model.version import Version
from registry.seal import freeze, project_snapshots, rollback_recovery
from registry.seal.caveats import at_commit, at_opening, retroactive
from registry.seal.caveats.at_opening import OpeningContext
from registry.seal.snapshot_cache import SnapshotCache
from registry.splits.overlap.comparison import create_split_comparer
from registry.studies import transitions

# After this many rounds of comparing examples, an opening is recorded despite concurrent changes.
_MAX_ROUNDS = 5


@dataclass(frozen=True)
class OpeningPreview:
    """A summary of an opening that is shown before it is recorded."""

    manifest: str
    splits: list[str]
    job_count: int
    cost: Mapping[str, int]  # the worst case, in micro-dollars by budget
    changed_files: list[str]  # since the freeze, excluding files that jobs wrote
    caveats: list[Caveat]


def list_uncleared_jobs(connection: Connection, version: Version) -> list[JobSpec]:
    """Return the held-out jobs of `version` that no opening has permitted to run yet."""
    keys = openings.get_unauthorized_job_keys(connection, version.id)
    return [job for job in version.jobs if job.key in keys] if keys else []


def predict_caveats(registry: Registry, connection: Connection, version: Version) -> list[Caveat]:
    """Return the caveats (qualifications of a result, such as leakage) of opening `version` now.

    They are computed for a job that uses every held-out split that the opening would cover.
    """
    if not (splits := _list_exposed_splits(list_uncleared_jobs(connection, version))):
        return []
    caveats = at_opening.build_opening_context(
        connection, create_split_comparer(registry.store), version, splits
    ).list_caveats(splits)
    return [*caveats, *parse_reason_text(at_opening.add_seen_before_reason(None, version.protocol))]


def open_held_out_splits(
    registry: Registry,
    version: Version,
    project: Project,
    cost: Mapping[str, int],
    announce: Callable[[OpeningPreview], bool],
) -> list[str]:
    """Record the opening of the frozen `version`, which permits its held-out jobs to run.

    The caller must call `prepare_held_out_jobs` before it starts those jobs.

    Args:
        project: The project directory, whose file hashes are stored with the opening.
        cost: The jobs' worst-case cost, in micro-dollars by budget name.
        announce: A callback that shows a preview of the opening and lets the user cancel it. It returns True
            if it paused for the user. The project's files are then hashed again, as they may have changed.

    Returns:
        The names of the opened splits, or an empty list if another process opened them first.

    Raises:
        RefusedError: `version` is not frozen, is not the latest or is damaged, `cost` exceeds a budget, or
            the database was rolled back.
    """
    rollback_recovery.require_opening_preconditions(registry)
    _require_intact_freeze(registry, version)
    snapshot, hashes = project_snapshots.take_project_snapshot(registry, version, project)
    with registry.db.read() as connection:
        if not (uncleared_jobs := _list_jobs_to_open(connection, version, cost)):
            return []
        preview = OpeningPreview(
            manifest=str(openings.get_freeze_hash(connection, version.id)),
            splits=_list_exposed_splits(uncleared_jobs),
            job_count=len(uncleared_jobs),
            cost=cost,
            changed_files=_list_files_changed_since_freeze(registry, connection, version, hashes),
            caveats=predict_caveats(registry, connection, version),
        )
    if announce(preview):
        snapshot, _ = project_snapshots.take_project_snapshot(registry, version, project)
    digest = registry.store.put(snapshot.encode())
    snapshot_cache, comparer = SnapshotCache(registry), create_split_comparer(registry.store)
    snapshot_cache.prefetch_snapshots([(version.id, SnapshotPhase.FREEZE)])
    snapshot_cache.add_snapshot((version.id, SnapshotPhase.OPENING), snapshot)

    def record_opening_if_unchanged(
        connection: Connection, context: OpeningContext, as_of: int, is_last_round: bool
    ) -> list[str] | None:
        if not (uncleared_jobs := _list_jobs_to_open(connection, version, cost)):
            return []
        if openings.get_latest_held_out_state_event_id(connection) != as_of:
            if not is_last_round:
                return None
            context = replace(context, overtaken_after=as_of)
        _write_opening(
            connection,
            snapshot_cache,
            version,
            uncleared_jobs,
            context.copy_with_reloaded_data_reads(connection, version),
            digest,
        )
        return preview.splits

    opened, round_count = None, 0
    while opened is None:
        # Comparing examples is slow, so it happens outside the write lock. If another seal event is recorded
        # meanwhile, the next round compares only the new splits. `prepare_held_out_jobs` handles events that
        # arrive during the last round.
        round_count += 1
        with registry.db.read() as connection:
            as_of = openings.get_latest_held_out_state_event_id(connection)
            context = at_opening.build_opening_context(connection, comparer, version, preview.splits)
        rollback_recovery.require_opening_preconditions(
            registry
        )  # a copy of the registry may have opened meanwhile
        opened = snapshot_cache.run_transaction(
            partial(
                record_opening_if_unchanged,
                context=context,
                as_of=as_of,
                is_last_round=round_count == _MAX_ROUNDS,
            )
        )
    return opened


def prepare_held_out_jobs(registry: Registry, study: str) -> None:
    """Complete the steps that must follow an opening of `study` before its held-out jobs start.

    This writes a marker file for each opening to the file store, and records any newly discovered reason why
    the results are exploratory. Every process calls it, since the process that recorded the opening may have
    died before these steps.
    """
    rollback_recovery.require_openings_in_sync(registry)
    retroactive.record_missing_reasons(registry, study)


def _list_exposed_splits(jobs: Sequence[JobSpec]) -> list[str]:
    return sorted({split for job in jobs for split in job.exposed})


def _list_jobs_to_open(connection: Connection, version: Version, cost: Mapping[str, int]) -> list[JobSpec]:
    """Return the held-out jobs that opening `version` now would permit to run.

    Args:
        cost: The jobs' worst-case cost, in micro-dollars by budget name.

    Raises:
        RefusedError: A newer version has replaced `version`, or `cost` exceeds a budget.
    """
    if not transitions.version_allows_action(connection, version, StudyAction.OPEN):
        return []
    freeze.require_current_version(connection, version)
    for name, micros in cost.items():
        budgets.require_available_budget(
            budgets.get_budget(connection, name), micros, f"opening {version.label}"
        )
    return list_uncleared_jobs(connection, version)


def _list_files_changed_since_freeze(
    registry: Registry, connection: Connection, version: Version, hashes: Mapping[str, str]
) -> list[str]:
    freeze_snapshot = project_snapshots.load_project_snapshot(
        connection, registry.store, version.id, SnapshotPhase.FREEZE
    )
    changed = [name for name, digest in hashes.items() if freeze_snapshot.has_file(name, digest) is False]
    writers = FileWriterIndex(connection, changed)
    return sorted(name for name in changed if not writers.has_matching_write(name, hashes[name]))


def _write_opening(
    connection: Connection,
    snapshot_cache: SnapshotCache,
    version: Version,
    jobs: Sequence[JobSpec],
    context: OpeningContext,
    snapshot_sha256: str,
) -> None:
    ids, splits = get_version_job_ids(connection, version.id), _list_exposed_splits(jobs)
    declared_reasons = at_opening.add_seen_before_reason(None, version.protocol)
    subject = f"{version.label}: {', '.join(splits)}"
    caveats_by_job = {ids[job.key]: context.list_caveats(job.exposed) for job in jobs}
    clearances = [Clearance(job_id, version.id, version.id, declared_reasons) for job_id in caveats_by_job]
    openings.record_opening(
        connection,
        subject,
        NewOpening(version.id, splits, clearances, caveats_by_job, context.prior_openings, snapshot_sha256),
    )
    # Another study may have run some of the jobs already.
    record_caveats(
        connection,
        subject,
        version.id,
        at_commit.compute_attempt_caveats(
            connection, snapshot_cache.get_snapshots, version.id, caveats_by_job
        ),
    )


def _require_intact_freeze(registry: Registry, version: Version) -> None:
    """Raise `RefusedError` unless `version` is frozen, and its rows and files match the freeze.

    Held-out data is hashed but not decoded.
    """
    with registry.db.read() as connection:
        if not openings.get_freeze_hash(connection, version.id):
            raise RefusedError(f"{version.study} is not frozen, so it cannot be opened.")
        verifier, version_ids = LedgerVerifier(connection), [version.id]
        files, _ = check_stored_files(connection, registry.store, version_ids, report_deleted=False)
        checks = (
            verifier.check_events(),
            verifier.check_rows(version_ids),
            files,
            check_freezes(connection, version_ids),
        )
    problems = [problem.message for check in checks for problem in check.problems]
    # Files omitted from an archive do not count as damage, but the held-out jobs would fail without them, and
    # an opening cannot be undone.
    problems += [files.skipped] if files.skipped else []
    if problems:
        details = "\n".join(f"  {problem}" for problem in problems[:5])
        raise RefusedError(
            f"{version.study} no longer matches its freeze, so nothing was opened.\n{details}\n"
            "`sealbook audit` lists all the damage."
        )
