"""Restoring stored files from the project's working tree, its git history, or an installed package."""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from registry import limits
from registry.db.storage.file_provenance import (
    RecordedFile,
    iter_saved_files,
    iter_traced_files,
    list_version_source_files,
)
from registry.errors import SealbookError
from registry.formats.hashing import hash_bytes
from registry.formats.project_files import normalize_newlines
from registry.log import get_logger
from registry.maintenance.repair.missing_files import RepairTracker, read_candidate_chunks
from registry.maintenance.rerun.project_locator import LocalProject
from registry.model.source import path_to_module_name
from registry.project import git
from registry.project.boundary import ProjectBoundary
from registry.protocol import python_studies
from registry.source.capture import find_import_root

_MAX_COMMITS = 200  # how many of the latest commits that changed a file are searched

logger = get_logger(__name__)


def restore_files_from_projects(
    tracker: RepairTracker, locate_project: Callable[[int], LocalProject]
) -> None:
    """Restore the missing files in `tracker` from project directories, git history and installed packages.

    Args:
        locate_project: A function that returns the project on this host for a study version's ID.
    """
    for version_id, missing_files in tracker.iter_unrestored_files_by_version():
        local_project = locate_project(version_id)
        for digest, path in dict.fromkeys(_iter_candidate_paths(tracker, local_project)):
            if tracker.is_missing(digest):
                _restore_file_from_path(tracker, digest, path)
        sources = [
            file
            for file in missing_files
            if "source" in file.content_kinds and tracker.is_missing(file.sha256)
        ]
        if sources and local_project.protocol_path and local_project.protocol_path.suffix == ".py":
            if tracker.is_dry_run:
                for file in sources:
                    file.would_try = f"loading the study in {local_project.protocol_path}"
            else:
                _restore_source_excerpts(tracker, local_project.protocol_path, local_project.version.study)
    for file in tracker.list_unrestored_files("source"):
        file.obstacles.append(
            "No file of the project, its git history or an installed package has its bytes."
        )


def iter_source_candidates(
    local_project: LocalProject, source: list[RecordedFile]
) -> Iterator[tuple[str, Path]]:
    """Yield the paths on this host at which each recorded source file in `source` might be found.

    The paths lie under the directories of `local_project` or in installed packages, and need not exist.

    Yields:
        Pairs of a file's recorded hash and one candidate path.
    """
    roots = local_project.import_roots
    # A module may also have been imported from the directory of the stage's entry file.
    entries = (code.function.rpartition(":")[0] for code in local_project.version.code.values())
    roots += [
        (root / entry).parent for entry in entries if "/" in entry for root in local_project.import_roots
    ]
    if (loader := local_project.loader_path) is not None:
        roots += [
            directory for directory in loader.parents if directory.is_relative_to(local_project.project.root)
        ]
    for file in source:
        installed = find_import_root(path_to_module_name(file.path).partition(".")[0])
        yield from ((file.sha256, root / file.path) for root in dict.fromkeys([*roots, installed]) if root)


def _iter_candidate_paths(tracker: RepairTracker, local_project: LocalProject) -> Iterator[tuple[str, Path]]:
    with tracker.registry.db.read() as connection:
        source, traced, saved = (
            [file for file in query(connection, local_project.version.id) if tracker.is_missing(file.sha256)]
            for query in (list_version_source_files, iter_traced_files, iter_saved_files)
        )
    if source:
        yield from iter_source_candidates(local_project, source)
    yield from (
        (file.sha256, Path(ProjectBoundary(local_project.project).to_absolute_path(file.path)))
        for file in traced
    )
    yield from ((file.sha256, root / file.path) for file in saved for root in local_project.import_roots)


def _restore_file_from_path(tracker: RepairTracker, digest: str, path: Path) -> None:
    if not tracker.missing_files[digest].is_required:
        return
    if "source" not in tracker.missing_files[digest].content_kinds:
        if path.is_file():
            tracker.try_restore_file(digest, read_candidate_chunks(path), str(path))
        return
    for content, origin in chain(_read_working_copy(path), _iter_git_revisions(path)):
        # Sealbook 0.1.0 stored source with the line ends that it had, and a checkout may have changed them.
        for variant in (
            content,
            normalize_newlines(content),
            normalize_newlines(content).replace(b"\n", b"\r\n"),
        ):
            if hash_bytes(variant) == digest:
                tracker.try_restore_file(digest, [variant], origin)
                return


def _read_working_copy(path: Path) -> Iterator[tuple[bytes, str]]:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= 2 * limits.MAX_SOURCE_BYTES:
            yield path.read_bytes(), str(path)


def _iter_git_revisions(path: Path) -> Iterator[tuple[bytes, str]]:
    if (tree := git.find_work_tree(path.parent)) is None:
        return
    name = path.relative_to(tree).as_posix()
    commits = _run_git(
        tree, "log", "--all", "--reflog", f"-n{_MAX_COMMITS}", "--format=%H", "--", f":(literal){name}"
    )
    for commit in commits.decode().split():
        yield (
            _run_git(tree, "cat-file", "blob", f"{commit}:{name}"),
            f"{name} in the git commit {commit[:12]}",
        )


def _run_git(tree: Path, *arguments: str) -> bytes:
    try:
        return subprocess.run(["git", "-C", str(tree), *arguments], capture_output=True, check=False).stdout
    except OSError:
        return b""


def _restore_source_excerpts(tracker: RepairTracker, file: Path, study: str) -> None:
    """Restore the missing source code in `tracker` for the study named `study`, defined in the Python `file`.

    The store keeps the study's functions as excerpts of `file`, not as the whole file. The study is therefore
    loaded to extract the excerpts again.
    """
    try:
        for content in python_studies.load_python_study(file, study).excerpts.values():
            tracker.try_restore_file(hash_bytes(content), [content], str(file))
    except SealbookError as error:
        logger.debug("Cannot restore excerpts from %s: %s", file, type(error).__name__)
