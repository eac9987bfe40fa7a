"""Loading of one job's attempts, inputs, outputs and dependencies, without unopened held-out outputs."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sqlalchemy import Connection

from registry import limits
from registry.db import schema
from registry.db.outputs.results import ResultRow
from registry.db.outputs.rows import get_read_splits_by_job
from registry.db.reporting import job_details
from registry.db.reporting.job_details import (
    AdjacentJob,
    Artifact,
    Checkpoint,
    JobAttempt,
    LimitedRows,
    Policy,
    ProjectFile,
    Score,
    StoredFile,
    VersionJob,
)
from registry.db.storage.weights import filter_deletable_checkpoint_hashes
from registry.db.studies.sources import get_source_file_hashes
from registry.db.studies.versions import list_version_names
from registry.errors import CheckError, InputError, SealedError
from registry.handle import Registry
from registry.integrity.stored_files import find_deleted_checkpoints
from registry.model.states import Status
from registry.model.version import VersionName
from registry.store.tombstones import REPAIR_HINT, describe_deleted_checkpoint

DEFAULT_ITEM_LIMIT = 200  # for each kind of input and output


@dataclass(frozen=True)
class LinkedJob:
    """A job that another job depends on, or that depends on it."""

    job_id: int
    stage: str
    params: dict[str, Any]
    status: Status
    rehearsal: bool


def _build_empty_limited_rows() -> LimitedRows[Any]:
    return LimitedRows([], 0)


@dataclass(frozen=True)
class JobDetail:
    """A job's status, attempts, inputs and outputs, limited to what the study version `study` may display.

    Attributes:
        is_shown: False if the job is held out and no opening of `study` covers it. `status` is then pending,
            and `attempts` and all the fields after it are empty.
        needs: The jobs that this job depends on.
        needed_by: The jobs that depend on this job.
    """

    study: VersionName
    job_id: int
    stage: str
    function: str
    status: Status
    reason: str | None
    held_out: bool
    rehearsal: bool
    is_shown: bool
    params: dict[str, Any]
    needs: LimitedRows[LinkedJob]
    needed_by: LimitedRows[LinkedJob]
    attempts: list[JobAttempt] = field(default_factory=list)
    # the hash of each split it read, by name
    splits: dict[str, str | None] = field(default_factory=dict)
    source: dict[str, str] = field(default_factory=dict)  # the hash of each file, by its path
    reads: LimitedRows[ProjectFile] = field(default_factory=_build_empty_limited_rows)
    files: LimitedRows[StoredFile] = field(default_factory=_build_empty_limited_rows)
    checkpoints: LimitedRows[Checkpoint] = field(default_factory=_build_empty_limited_rows)
    # how to restore its checkpoints, if `gc --weights` deleted any
    checkpoint_restore_hint: str | None = None
    artifacts: LimitedRows[Artifact] = field(default_factory=_build_empty_limited_rows)
    scores: LimitedRows[Score] = field(default_factory=_build_empty_limited_rows)
    policies: LimitedRows[Policy] = field(default_factory=_build_empty_limited_rows)
    results: LimitedRows[ResultRow] = field(default_factory=_build_empty_limited_rows)


class Download(NamedTuple):
    """The size, hash and content stream of a stored file."""

    size: int
    sha256: str
    chunks: Iterator[bytes]  # raises after the last chunk if the hash does not match


def load_job_detail(
    registry: Registry, study: VersionName, job_id: int, limit: int = DEFAULT_ITEM_LIMIT
) -> JobDetail:
    """Return the status, attempts, inputs and outputs of job `job_id` in the study version `study`.

    The attempts and outputs of a held-out job are omitted until the version has been opened for that job.

    Args:
        limit: The maximum number of items in each list of inputs or outputs.

    Raises:
        InputError: The version has no such job.
    """
    with registry.db.read() as connection:
        job = get_version_job(connection, study, job_id)
        basic_detail = JobDetail(
            study=study,
            job_id=job_id,
            stage=job.stage,
            function=job.function,
            status=job.status,
            reason=job.reason,
            held_out=job.held_out,
            rehearsal=job.rehearsal,
            is_shown=job.is_shown,
            params=json.loads(job.params),
            needs=_parse_linked_jobs(job_details.list_input_jobs(connection, study.study, job_id, limit)),
            needed_by=_parse_linked_jobs(
                job_details.list_dependent_jobs(connection, study.study, job_id, limit)
            ),
        )
        if not job.is_shown:
            return basic_detail
        hashes = json.loads(job.context).get("splits", {})
        read_set = job_details.get_last_read_sets(connection, [job_id]).get(job_id)
        checkpoints = job_details.list_job_outputs(connection, Checkpoint, schema.checkpoint, job_id, limit)
        return replace(
            basic_detail,
            attempts=job_details.list_job_attempts(connection, job_id),
            splits={
                name: hashes.get(name)
                for name in get_read_splits_by_job(connection, [job_id]).get(job_id, ())
            },
            source=get_source_file_hashes(connection, job.source_sha256),
            reads=job_details.list_read_set_files(connection, read_set, limit)
            if read_set
            else _build_empty_limited_rows(),
            files=job_details.list_job_files(connection, job_id, limit),
            checkpoints=checkpoints,
            checkpoint_restore_hint=_describe_deleted_checkpoints(registry, connection, checkpoints.items),
            artifacts=job_details.list_job_outputs(connection, Artifact, schema.saved, job_id, limit),
            scores=job_details.list_job_outputs(connection, Score, schema.score, job_id, limit),
            policies=job_details.list_job_outputs(connection, Policy, schema.policy, job_id, limit),
            results=job_details.list_job_results(connection, study.study, job_id, limit),
        )


def get_version_job(connection: Connection, study: VersionName, job_id: int) -> VersionJob:
    """Return the record of job `job_id` in the study version `study`.

    The record's field `is_shown` is false if the job is held out and no opening of `study` covers it.

    Raises:
        InputError: The version has no such job.
    """
    is_valid_id = limits.to_int64_or_none(job_id) is not None
    if not (jobs := job_details.list_version_jobs(connection, study, job_id) if is_valid_id else []):
        hints = [f"It is one of {other.study}." for other in list_job_versions(connection, job_id)]
        advice = next(iter(hints), f"`sealbook runs {study.study}` lists their IDs.")
        raise InputError(f"{study.study} has no job {job_id}. {advice}")
    return jobs[0]


def list_job_versions(connection: Connection, job_id: int) -> list[VersionName]:
    """Return the study versions that include job `job_id`, in order of preference for displaying the job.

    Versions in which the job's outputs are visible come first. Among equals, current versions precede
    versions that have been replaced. Current versions are sorted oldest first, because newer studies only
    reused the job. Replaced versions are sorted newest first.
    """
    is_valid_id = limits.to_int64_or_none(job_id) is not None
    is_visible_by_version = job_details.get_job_visibility(connection, job_id) if is_valid_id else {}

    def get_sort_key(version: VersionName) -> tuple[bool, bool, int]:
        is_earlier = version.study != version.plain
        return (
            not is_visible_by_version[version.version_id],
            is_earlier,
            -version.version_id if is_earlier else version.version_id,
        )

    return sorted(
        (
            version
            for version in list_version_names(connection)
            if version.version_id in is_visible_by_version
        ),
        key=get_sort_key,
    )


def open_stored_file(registry: Registry, study: VersionName, job_id: int, name: str, path: str) -> Download:
    """Return the size, hash and content stream of a file that job `job_id` stored with `job.file`.

    If the file is missing from the file store, this call raises an error, before any content is streamed.

    Args:
        study: The study version whose openings decide whether a held-out job's files may be read.
        name: The name under which the job stored the file, or the directory that contains it.
        path: The file's relative path within that stored output.

    Raises:
        SealedError: The job is held out, and `study` has not been opened.
        InputError: The job stored no such file.
        CheckError: The stored file does not have the recorded size.
    """
    with registry.db.read() as connection:
        if not get_version_job(connection, study, job_id).is_shown:
            raise SealedError(f"job {job_id} is held out, and {study.study} has not been opened.")
        file_key = limits.validate_text("The name", name), limits.validate_text("The path", path)
        file = job_details.find_job_file(connection, job_id, *file_key)
    if file is None:
        raise InputError(
            f'Job {job_id} stored no file "{path}" under the name "{name}". The view `files` lists them.'
        )
    if registry.store.get_size(file.sha256) != file.size:
        raise CheckError(f"stored file {file.sha256} is not of the size that was recorded. {REPAIR_HINT}")
    # Bypass the cache: a large download would fill it, and evict the files that jobs need.
    return Download(file.size, file.sha256, registry.store.fetch_chunks(file.sha256))


def _describe_deleted_checkpoints(
    registry: Registry, connection: Connection, checkpoints: Iterable[Checkpoint]
) -> str | None:
    if deleted_digests := filter_deletable_checkpoint_hashes(
        connection, {checkpoint.sha256 for checkpoint in checkpoints}
    ):
        for study in find_deleted_checkpoints(connection, registry.store, deleted_digests).values():
            return f"A checkpoint of this job {describe_deleted_checkpoint(study)}"
    return None


def _parse_linked_jobs(neighbours: LimitedRows[AdjacentJob]) -> LimitedRows[LinkedJob]:
    jobs = [LinkedJob(**vars(job) | {"params": json.loads(job.params)}) for job in neighbours.items]
    return LimitedRows(jobs, neighbours.total)
