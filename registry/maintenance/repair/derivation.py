"""Recomputing lost files of the store without running a job.

These are data splits, the digests (hashes) of their examples, and project snapshots, which list the hashes of
a project's files.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, suppress
from pathlib import Path

from registry import progress
from registry.db.storage.file_provenance import (
    get_splits_by_digest_file,
    iter_traced_files,
    list_version_source_files,
)
from registry.display import extract_summary_line
from registry.errors import CheckError, SealbookError
from registry.formats.hashing import hash_bytes
from registry.formats.project_files import ProjectSnapshot
from registry.maintenance.repair.missing_files import MissingFile, RepairTracker
from registry.maintenance.repair.project_files import iter_source_candidates
from registry.maintenance.rerun.project_locator import LocalProject
from registry.project.boundary import ProjectBoundary
from registry.seal import project_snapshots
from registry.splits import storage

_MAX_SEARCHED_NAMES = 5_000_000  # file names, summed over the candidate snapshots of one version
_NO_DATA_MESSAGE = "It is made from its split's data, which is not in the store either."
FOREIGN_CODE_MESSAGE = "Its study's code has never run on this host, and is known only from the registry."


def restore_splits_from_loaders(
    tracker: RepairTracker, locate_project: Callable[[int], LocalProject], *, may_run_any: bool
) -> None:
    """Restore the missing data splits in `tracker` by calling the stored data loader of each study version.

    Args:
        locate_project: A function that returns the project on this host for a study version's ID.
        may_run_any: Whether to call a loader even if its study has never run on this host and has no project
            directory here.
    """
    for version_id, missing_files in tracker.iter_unrestored_files_by_version("data"):
        local_project = locate_project(version_id)
        loader = f"the loader of {local_project.version.study}"
        if local_project.is_foreign and not may_run_any:
            _add_restore_failure_reason(
                missing_files, f"{FOREIGN_CODE_MESSAGE} Add --rerun to call {loader}."
            )
        elif tracker.is_dry_run:
            for missing_file in missing_files:
                missing_file.would_try = loader
        else:
            try:
                with progress.track_task(f"Calling {loader}", 1, "calls"):
                    _call_loader(tracker, local_project, missing_files, loader)
            except SealbookError as error:
                cause = extract_summary_line(tracker.clarify_missing_file_error(str(error)))
                _add_restore_failure_reason(missing_files, f"Calling {loader} failed: {cause}")


def restore_example_digests(tracker: RepairTracker) -> None:
    """Recompute the missing files in `tracker` that hold the digest (hash) of each example in a data split.

    Such a file has several possible formats, and the one that gives the recorded file hash is stored.
    """
    if not (missing_files := tracker.list_unrestored_files("digests")):
        return
    data_by_digests = tracker.registry.db.read_with_retry(get_splits_by_digest_file)
    with progress.track_task("Making digests of examples", len(missing_files), "files") as task:
        for missing_file in missing_files:
            data = tracker.missing_files.get(data_by_digests[missing_file.sha256])
            if tracker.is_dry_run and (data is None or data.restored_from or data.would_try):
                missing_file.would_try = "the split's data"
            elif tracker.is_dry_run:
                missing_file.obstacles.append(_NO_DATA_MESSAGE)
            else:
                _recompute_digests(tracker, missing_file, data_by_digests[missing_file.sha256])
            task.advance()


def restore_project_snapshots(tracker: RepairTracker, locate_project: Callable[[int], LocalProject]) -> None:
    """Restore the missing project snapshots (lists of a project's file hashes) in `tracker`.

    Candidate snapshots are built from the project's current files until one has the recorded hash.

    Args:
        locate_project: A function that returns the project on this host for a study version's ID.
    """
    for version_id, missing_files in tracker.iter_unrestored_files_by_version("snapshot"):
        local_project = locate_project(version_id)
        with progress.track_task("Listing the project", None, "tries") as task:
            for snapshot in _iter_candidate_snapshots(tracker, local_project):
                tracker.try_restore_file(
                    hash_bytes(content := snapshot.encode()), [content], "the project's files"
                )
                task.advance()
                if not any(tracker.is_missing(missing_file.sha256) for missing_file in missing_files):
                    break
        _add_restore_failure_reason(
            missing_files,
            f"The files in {local_project.project.root} are not as they were when the snapshot was taken.",
        )


def _call_loader(
    tracker: RepairTracker, local_project: LocalProject, missing_files: list[MissingFile], loader: str
) -> None:
    for splits in local_project.iter_loaded_splits(tracker.registry):
        for split in splits.values():
            tracker.try_restore_file(
                split.sha256, split.content.iter_chunks() if split.content else (), loader
            )
        if not any(tracker.is_missing(missing_file.sha256) for missing_file in missing_files):
            return
    _add_restore_failure_reason(missing_files, f"The data that {loader} returns now is not the same.")


def _recompute_digests(tracker: RepairTracker, missing_file: MissingFile, data_sha256: str) -> None:
    try:
        is_restored = bool(
            storage.restore_digest_files(tracker.registry.store, data_sha256, [missing_file.sha256])
        )
    except CheckError:
        missing_file.obstacles.append(_NO_DATA_MESSAGE)
        return
    if is_restored:
        missing_file.restored_from = "the split's data"
    else:
        missing_file.obstacles.append("Its split's data gives other digests.")


def _iter_candidate_snapshots(
    tracker: RepairTracker, local_project: LocalProject
) -> Iterator[ProjectSnapshot]:
    """Yield candidates for a lost project snapshot, which lists the hashes of the files of `local_project`.

    The first candidate lists the files as they are now. Later candidates use the hashes recorded in the
    database for files that have since been edited. They also omit a growing number of the most recently
    changed files, which may not have existed when the snapshot was taken.
    """
    boundary = ProjectBoundary(local_project.project)
    with chdir(local_project.working_directory):
        current, hashes = project_snapshots.take_project_snapshot(
            tracker.registry, local_project.version, local_project.project
        )
    yield current
    recorded = _get_recorded_hashes(tracker, local_project, boundary, hashes)
    edited = {name: digest for name, digest in recorded.items() if hashes.get(name) != digest}
    for files in (hashes | edited, hashes) if edited else (hashes,):
        newest_first = sorted(
            files.keys() - edited.keys(), key=lambda name: -_get_change_time(boundary.to_absolute_path(name))
        )
        remaining = dict(files)
        yield ProjectSnapshot.from_hashes(current.folders, remaining)
        for name in newest_first[: _MAX_SEARCHED_NAMES // max(1, len(files))]:
            del remaining[name]
            yield ProjectSnapshot.from_hashes(current.folders, remaining)


def _get_recorded_hashes(
    tracker: RepairTracker,
    local_project: LocalProject,
    boundary: ProjectBoundary,
    current_hashes: Mapping[str, str],
) -> dict[str, str]:
    """Return the hashes that the database recorded for the files of `local_project`, by file name.

    The result covers the study version's source files and the files that its jobs accessed.

    Args:
        tracker: The repair's state, which provides the registry.
        boundary: The object that converts a path to the name under which the database records the file.
        current_hashes: The hashes of the files that exist now, by name. Other files are omitted from the
            result.
    """
    with tracker.registry.db.read() as connection:
        source = list_version_source_files(connection, local_project.version.id)
        recorded = {
            file.path: file.sha256 for file in iter_traced_files(connection, local_project.version.id)
        }
    recorded |= {
        boundary.to_recorded_name(str(path)): digest
        for digest, path in iter_source_candidates(local_project, source)
    }
    if local_project.protocol_path:  # only excerpts of a Python study are stored
        recorded.pop(boundary.to_recorded_name(str(local_project.protocol_path)), None)
    return {name: digest for name, digest in recorded.items() if name in current_hashes}


def _get_change_time(path: str) -> int:
    with suppress(OSError):
        return Path(path).stat().st_ctime_ns
    return 0


def _add_restore_failure_reason(missing_files: list[MissingFile], obstacle: str) -> None:
    for missing_file in missing_files:
        missing_file.obstacles.append(obstacle)
