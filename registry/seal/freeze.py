"""Freezes a study version once all of its jobs that use no held-out data have finished."""

from sqlalchemy import Connection

from registry.db.seal.openings import get_freeze_hash, record_freeze
from registry.db.studies.versions import get_current_version_id
from registry.errors import RefusedError
from registry.formats.manifest import hash_manifest
from registry.handle import Registry
from registry.integrity.freezes import build_manifest
from registry.model.project import Project
from registry.model.study_state import StudyAction
from registry.model.version import Version
from registry.seal import project_snapshots
from registry.studies import transitions


def freeze_version(registry: Registry, version: Version, project: Project) -> str | None:
    """Freeze `version` if it is not frozen yet, and return the hash that identifies the freeze.

    If the version has held-out jobs, the hashes of the files in `project` are stored with the freeze.

    Returns:
        The hash, or None while a job that uses no held-out data is unfinished.

    Raises:
        RefusedError: A newer version has replaced `version`.
    """
    with registry.db.read() as connection:
        if existing := get_freeze_hash(connection, version.id):
            return existing
        if (manifest := build_manifest(connection, version.id)) is None:
            return None
    snapshot = None
    if any(job.exposed for job in version.jobs):
        snapshot = registry.store.put(
            project_snapshots.take_project_snapshot(registry, version, project)[0].encode()
        )
    content = manifest.content
    with registry.db.write() as connection:
        # Another process may have frozen the version in the meantime.
        if transitions.version_allows_action(connection, version, StudyAction.FREEZE):
            require_current_version(connection, version)
            record_freeze(connection, version.label, version.id, content, snapshot)
    return hash_manifest(content)


def require_current_version(connection: Connection, version: Version) -> None:
    """Raise `RefusedError` if `version` is no longer the newest version of its study."""
    if get_current_version_id(connection, version.study) != version.id:
        raise RefusedError(
            f"{version.study}@{version.number} was replaced by a newer version while it ran. "
            "Run the study again."
        )
