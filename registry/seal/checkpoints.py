"""Plans and records the deletion of a finished study's checkpoints by `sealbook gc --weights`.

It also refuses an opening whose held-out jobs need a deleted checkpoint.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from sqlalchemy import Connection

from registry.db.reporting.activity import count_jobs_by_stage
from registry.db.seal.openings import get_unauthorized_job_keys
from registry.db.storage.gc import get_leased_attempt_ids
from registry.db.storage.weights import (
    get_deletable_input_checkpoints,
    list_job_file_sizes,
    load_checkpoint_retention,
    mark_checkpoints_deletable,
)
from registry.db.studies.versions import get_current_version_id, list_version_ids
from registry.errors import InputError, RefusedError
from registry.handle import Registry
from registry.integrity.stored_files import find_deleted_checkpoints
from registry.model.version import Version, VersionName
from registry.store.tombstones import describe_deleted_checkpoint


@dataclass(frozen=True)
class CheckpointDeletionPlan:
    """What `sealbook gc --weights` would delete and keep for one study.

    Each dict maps a checkpoint's hash to its size in bytes.

    Attributes:
        to_record: Checkpoints to record in the ledger as no longer needed by this study.
        to_remove: Checkpoints to delete, since no other study needs them.
        shared: Checkpoints that stay because other studies need them.
        shared_with: The names of those other studies.
        other_outputs: Checkpoints that stay because they are also stored as another kind of output.
        lost: Checkpoints that are missing from the store, with size 0.
        job_file_sizes: The sizes of the files that jobs stored with `job.file`, all of which stay.
    """

    to_record: dict[str, int]
    to_remove: dict[str, int]
    shared: dict[str, int]
    shared_with: list[str]
    other_outputs: dict[str, int]
    lost: dict[str, int]
    job_file_sizes: list[int]


def require_finished_study(
    connection: Connection, study: VersionName, lost_attempts: Collection[int]
) -> None:
    """Check that no job of `study` can still need its checkpoints.

    Args:
        lost_attempts: The IDs of dead attempts, whose leases are ignored.

    Raises:
        InputError: `study` names one version instead of the whole study.
        RefusedError: The study is running, is unfinished, or has held-out jobs to open.
    """
    name = study.plain
    if study.study != name:
        raise InputError(
            f"--weights gives up the checkpoints of all versions. Name {name}, not {study.study}."
        )
    if get_leased_attempt_ids(connection, list_version_ids(connection, name)).difference(lost_attempts):
        raise RefusedError(
            f"{name} is running, so its weights are kept.\n"
            f"Wait until it has finished. If its run was killed, `sealbook run {name}` goes on."
        )
    sealed_count = len(get_unauthorized_job_keys(connection, study.version_id))
    stages = [counts for counts in count_jobs_by_stage(connection, name) if not counts.rehearsal]
    unfinished_count = sum(counts.pending + counts.running + counts.failed for counts in stages)
    if unfinished_count > sealed_count:
        raise RefusedError(
            f"{name} is unfinished, and the jobs that are left may need its weights.\n"
            f"`sealbook status {name}` lists them, and `sealbook run {name}` goes on."
        )
    if sealed_count:
        raise RefusedError(
            f"{name} still has held-out jobs to open, which may need its weights.\n"
            f"Finish it first: sealbook run {name} --open"
        )


def plan_checkpoint_deletion(
    connection: Connection, study: str, stored_sizes: Mapping[str, int], *, with_lost: bool
) -> CheckpointDeletionPlan:
    """Return which checkpoints of `study` can be deleted, and which must stay.

    Args:
        stored_sizes: The size of each file in the store, by hash.
        with_lost: Whether the plan also lists checkpoints that are already missing from the store. Once those
            are recorded as deleted, `sealbook audit` no longer reports them as damage.
    """
    usage = load_checkpoint_retention(connection, study)
    lost = usage.list_study_checkpoints(study).difference(
        stored_sizes, usage.non_checkpoint_digests, usage.find_deletable_checkpoints()
    )
    sizes = {
        digest: stored_sizes[digest] for digest in usage.list_study_checkpoints(study) & stored_sizes.keys()
    }
    other_outputs = {digest: size for digest, size in sizes.items() if digest in usage.non_checkpoint_digests}
    needed_by = {
        digest: usage.list_retaining_studies(digest) for digest in sizes.keys() - other_outputs.keys()
    }
    other_studies = {digest: studies - {study} for digest, studies in needed_by.items()}
    return CheckpointDeletionPlan(
        to_record={
            digest: sizes[digest]
            for digest in needed_by
            if study in needed_by[digest] or not other_studies[digest]
        },
        to_remove={digest: sizes[digest] for digest in needed_by if not other_studies[digest]},
        shared={digest: sizes[digest] for digest in needed_by if other_studies[digest]},
        shared_with=sorted(set().union(*other_studies.values())),
        other_outputs=other_outputs,
        lost=dict.fromkeys(lost if with_lost else (), 0),
        job_file_sizes=list_job_file_sizes(connection, list_version_ids(connection, study)),
    )


def record_checkpoint_deletion(registry: Registry, study: VersionName, sizes: Mapping[str, int]) -> None:
    """Record in the ledger that `study` no longer needs the checkpoints in `sizes`.

    Args:
        sizes: The size of each checkpoint in bytes, by hash.

    Raises:
        RefusedError: The study now has a newer version than `study.version_id`, which may need them.
    """
    with registry.db.write() as connection:
        # A version that has finished stays finished, so only a new one could change what was checked.
        if get_current_version_id(connection, study.plain) != study.version_id:
            raise RefusedError(f"{study.plain} has just got a new version, so its weights are kept.")
        mark_checkpoints_deletable(connection, study.plain, study.version_id, sizes)


def filter_needed_checkpoints(connection: Connection, digests: Collection[str]) -> set[str]:
    """Return those of the file hashes `digests` whose files must not be deleted.

    A file must stay if a study still needs it as a checkpoint, or if it is also another kind of job output.
    """
    usage = load_checkpoint_retention(connection)
    return {
        digest
        for digest in digests
        if digest in usage.non_checkpoint_digests or usage.list_retaining_studies(digest)
    }


def pin_input_checkpoints(registry: Registry, version: Version) -> None:
    """Pin the checkpoints that `version` needs as inputs and that were marked for deletion.

    `sealbook gc --weights` marks checkpoints, and may not have deleted them yet. They are pinned before their
    existence is checked, so that a concurrent `gc` cannot delete one just after the check.

    Raises:
        RefusedError: One of the checkpoints has been deleted.
    """
    digests = registry.db.read_with_retry(
        lambda connection: get_deletable_input_checkpoints(connection, version.id)
    )
    for digest in digests:
        registry.store.pins.pin_file(digest)
    if deleted := registry.db.read_with_retry(
        lambda connection: find_deleted_checkpoints(connection, registry.store, digests)
    ):
        causes = (
            f"A checkpoint of their inputs {describe_deleted_checkpoint(study)}"
            for study in sorted({*deleted.values()})
        )
        raise RefusedError(
            f"the held-out jobs of {version.study} lack weights, so nothing was opened.\n" + "\n".join(causes)
        )
