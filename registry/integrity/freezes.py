"""Verifies that each freeze still matches the database, and that no job bypassed the freeze."""

from collections.abc import Collection
from functools import partial

from sqlalchemy import Connection

from registry.db.integrity import find_jobs_started_before_opening, find_jobs_with_post_freeze_policies
from registry.db.seal.openings import Freeze, list_freezes, list_jobs_to_freeze
from registry.db.studies.versions import get_version_row, get_version_splits
from registry.formats.manifest import FrozenJob, Manifest, hash_manifest
from registry.integrity.checks import Check, Problem, passes_check


def build_manifest(connection: Connection, version_id: int) -> Manifest | None:
    """Build the manifest of the study version `version_id` from its current database rows.

    The manifest is the record that a freeze stores. It holds the hashes of the protocol, the data loader and
    the splits. It also lists the version's jobs, and for each job that uses no held-out data, the hash of the
    ledger event that recorded its outputs.

    Returns:
        The manifest, or None while a job that uses no held-out data is unfinished.
    """
    version, jobs = get_version_row(connection, version_id), list_jobs_to_freeze(connection, version_id)
    if any(not job.sealed and job.commit is None for job in jobs):
        return None
    return Manifest(
        study=version.study,
        version=version.number,
        protocol=version.protocol_sha256,
        loader=version.loader_sha256,
        splits={name: split.sha256 for name, split in get_version_splits(connection, version_id).items()},
        jobs=[FrozenJob(job.stage, job.job_key, job.commit) for job in jobs],
    )


def check_freezes(connection: Connection, version_ids: Collection[int]) -> Check:
    """Check that the study versions `version_ids` still have the jobs and data that their freezes recorded.

    The check also fails if a job ran on held-out data before any opening, or if a job recorded a policy (a
    choice such as a decision threshold) after the freeze.

    Returns:
        The result of the check, with one problem for each violation.
    """
    check = Check("Freezes", "rebuilt")
    for freeze in list_freezes(connection, version_ids):
        check.count += 1
        if not passes_check(partial(_is_freeze_intact, connection, freeze)):
            message = f"the freeze of {freeze.study} v{freeze.number} no longer matches its jobs and data"
            check.problems.append(Problem(message, versions=frozenset([freeze.version_id])))
    out_of_order = {
        "ran on held-out data before any opening": find_jobs_started_before_opening(connection, version_ids),
        "added a policy after the freeze": find_jobs_with_post_freeze_policies(connection, version_ids),
    }
    for violation, jobs in out_of_order.items():
        check.problems += [Problem(f"job {job} {violation}", jobs=frozenset([job])) for job in jobs]
    return check


def _is_freeze_intact(connection: Connection, freeze: Freeze) -> bool:
    rebuilt = build_manifest(connection, freeze.version_id)
    return bool(
        rebuilt and rebuilt.content == freeze.content and hash_manifest(freeze.content) == freeze.sha256
    )
