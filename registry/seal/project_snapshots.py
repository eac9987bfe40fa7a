"""Takes snapshots of a project's file hashes at a study version's freeze and at its opening.

The held-out jobs have not run by then, so a snapshot covers the files that they might read. It is stored
separately from the hashed content of the freeze, so that editing an unrelated file does not create a new
version.
"""

from functools import lru_cache

from sqlalchemy import Connection

from registry.db.attempts.attempt_history import get_read_paths
from registry.db.seal.snapshots import SnapshotPhase, get_snapshot_hash
from registry.formats.project_files import ProjectSnapshot
from registry.handle import Registry
from registry.model.project import Project
from registry.model.protocol import Stage
from registry.model.source import is_built_in_function
from registry.model.version import Version
from registry.project.boundary import ProjectBoundary
from registry.project.listing import ProjectListing, hash_project_files, list_project_files
from registry.store.store import Store


def list_snapshot_files(version: Version, project: Project) -> ProjectListing:
    """List the files of `project` that the held-out jobs of `version` might read.

    Only stages that run the user's code are considered. A stage that runs one of Sealbook's built-in
    functions reads only the files that it is given.
    """
    boundary = ProjectBoundary(project)
    user_stages = [stage for stage in _list_held_out_stages(version) if not is_built_in_function(stage.run)]
    patterns = [boundary.compile_ignore_patterns(stage.ignore) for stage in user_stages]
    directories = boundary.list_root_directories() if user_stages and project.has_protocol else []
    if not all(stage.ignore for stage in user_stages):
        return list_project_files(boundary, directories, lambda _: False)
    return list_project_files(
        boundary, directories, lambda name: all(ignored.match(name) for ignored in patterns)
    )


def take_project_snapshot(
    registry: Registry, version: Version, project: Project
) -> tuple[ProjectSnapshot, dict[str, str]]:
    """Hash the files of `project` that the held-out jobs of `version` might read.

    Returns:
        A pair of the snapshot to store and a map from each file's name to its content hash. The map is
        returned separately because the snapshot holds the file names only as hashes.
    """
    boundary, file_listing = ProjectBoundary(project), list_snapshot_files(version, project)
    declared = [
        boundary.to_recorded_name(path)
        for stage in _list_held_out_stages(version)
        for path in boundary.list_declared_files(stage.files)
    ]
    read_paths = registry.db.read_with_retry(lambda connection: get_read_paths(connection, version.id))
    hashes = hash_project_files(boundary, file_listing, required_names=[*declared, *read_paths])
    return ProjectSnapshot.from_hashes(file_listing.directories, hashes), hashes


def load_project_snapshot(
    connection: Connection, store: Store, version_id: int, phase: SnapshotPhase
) -> ProjectSnapshot:
    """Return the project's file hashes as recorded at `phase`, the freeze or the opening, of `version_id`.

    The result is empty if that freeze or opening was made by Sealbook 0.1.0, which recorded no such hashes.

    Raises:
        CheckError: The stored file of hashes is missing or damaged.
    """
    digest = get_snapshot_hash(connection, version_id, phase)
    return _decode_snapshot(store, digest) if digest else ProjectSnapshot([], {})


@lru_cache(maxsize=4)
def _decode_snapshot(store: Store, digest: str) -> ProjectSnapshot:
    return ProjectSnapshot.decode(store.get(digest))


def _list_held_out_stages(version: Version) -> list[Stage]:
    names = {job.stage for job in version.jobs if job.exposed}
    return [stage for stage in version.protocol.stage if stage.name in names]
