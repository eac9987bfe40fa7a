"""Queries and ledger events that track which model checkpoints may be deleted.

A study releases its checkpoints for deletion with the command `sealbook gc --weights`.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

from sqlalchemy import Connection, func, select

from registry.db import ledger, views
from registry.db.engine import bulk
from registry.db.schema import checkpoint, ending, given_up, job_input, member, saved_file, version
from registry.db.storage.files import get_referenced_hashes
from registry.db.studies.jobs import select_job_ids
from registry.model.checkpoint_retention import CheckpointReference, CheckpointRetention
from registry.model.states import EventKind


def load_checkpoint_retention(connection: Connection, study: str | None = None) -> CheckpointRetention:
    """Return which studies use each model checkpoint file, and which have declared that it may be deleted.

    The result covers every file for which any study has ever made that declaration. If `study` is not None,
    it also covers the checkpoints of all versions of `study`.
    """
    waivers: dict[str, dict[str, int]] = defaultdict(dict)
    query = select(given_up.c.sha256, version.c.study, given_up.c.event).order_by(given_up.c.event)
    for digest, study_name, event in bulk.stream_rows(
        connection, query.join_from(given_up, version, version.c.id == given_up.c.version_id)
    ):
        waivers[digest][study_name] = event
    if not waivers and study is None:
        return CheckpointRetention({}, {}, set())

    checkpoint_versions = checkpoint.join(member, member.c.job_id == checkpoint.c.job_id)
    checkpoint_versions = checkpoint_versions.join(version, version.c.id == member.c.version_id)
    study_hashes = (
        select(checkpoint.c.sha256)
        .select_from(checkpoint_versions)
        .where(version.c.study == study)
        .correlate(None)
    )
    uses = select(checkpoint.c.sha256, version.c.study, member.c.event, checkpoint.c.event).select_from(
        checkpoint_versions
    )
    is_requested = checkpoint.c.sha256.in_(study_hashes.union(select(given_up.c.sha256)))
    needs = defaultdict(list)
    for digest, *need in bulk.stream_rows(connection, uses.where(is_requested)):
        needs[digest].append(CheckpointReference(*need))
    return CheckpointRetention(
        dict(needs), dict(waivers), get_referenced_hashes(connection, excluded_kind="weights") & needs.keys()
    )


def filter_deletable_checkpoint_hashes(connection: Connection, digests: Collection[str]) -> set[str]:
    """Return those of the checkpoint hashes `digests` that a study has ever released for deletion.

    Pass only a few hashes, because each becomes a SQL parameter and databases limit the number of those.
    """
    return set(connection.scalars(select(given_up.c.sha256).where(given_up.c.sha256.in_(digests))))


def get_deletable_input_checkpoints(connection: Connection, version_id: int) -> set[str]:
    """Return the hashes of the possibly deleted checkpoints that opening version `version_id` may need.

    A checkpoint is included if both of these conditions hold. First, a study has at some time declared that
    it may be deleted. Second, it was stored by an input job of one of the version's held-out jobs that is
    unfinished and not yet permitted to run.
    """
    columns = views.study_job.c
    finished_jobs = select(ending.c.finished_job_id).where(ending.c.finished_job_id.is_not(None))
    pending_jobs = select(columns.job_id).where(
        columns.version_id == version_id, columns.shown == 0, columns.job_id.not_in(finished_jobs)
    )
    inputs = select(job_input.c.input_id).where(job_input.c.job_id.in_(pending_jobs))
    query = select(checkpoint.c.sha256).where(
        checkpoint.c.job_id.in_(inputs), checkpoint.c.sha256.in_(select(given_up.c.sha256))
    )
    return set(connection.scalars(query))


def list_job_file_sizes(connection: Connection, version_ids: Collection[int]) -> list[int]:
    """Return the size in bytes of each distinct file that jobs of `version_ids` stored with `job.file`."""
    query = select(func.max(saved_file.c.size)).where(saved_file.c.job_id.in_(select_job_ids(version_ids)))
    return list(connection.scalars(query.group_by(saved_file.c.sha256)))


def mark_checkpoints_deletable(
    connection: Connection, study: str, version_id: int, sizes: Mapping[str, int]
) -> None:
    """Append a GIVE_UP event to the ledger, which records that `study` no longer needs some checkpoints.

    Args:
        version_id: The study's current version.
        sizes: The size in bytes of each of those checkpoint files, by content hash.
    """
    rows = [{"version_id": version_id, "sha256": digest, "size": sizes[digest]} for digest in sorted(sizes)]
    ledger.append_event(connection, EventKind.GIVE_UP, f"{study}: its checkpoints", {given_up: rows})
