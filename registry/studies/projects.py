"""Locates a study's project directory, and identifies the registry's files and the data files in it."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from registry.db.engine.location import DatabaseLocation
from registry.formats.project_files import SOURCE_SUFFIXES
from registry.handle import Registry
from registry.model.data import Split
from registry.model.project import Project
from registry.project import git, git_ignore

# A loader that reads more has a file for each example, and a stage may then read those of its own split.
_MAX_DATA_FILES = 100
_SMALL_FILE_BYTES = 1_000_000
_COMPILED_SUFFIXES = (".pyc", ".so")


def locate_project(protocol_directory: Path) -> Project:
    """Return the project that contains `protocol_directory`, the directory of a study's protocol file.

    The project's root is the enclosing git work tree, or `protocol_directory` itself if there is none.
    """
    return Project(str(git.find_work_tree(protocol_directory) or protocol_directory), str(protocol_directory))


def build_default_project(location: DatabaseLocation) -> Project:
    """Return the project to use for a study when no user-written protocol file is available on this host.

    Its root is the project directory that the database location `location` specifies, or the current working
    directory if it specifies none.
    """
    directory = str(location.project or Path.cwd())
    return Project(directory, directory, has_protocol=False)


def add_registry_files(project: Project, registry: Registry) -> Project:
    """Return a copy of `project` whose `registry_files` lists the local files of `registry`.

    Those are the SQLite database's files and the file store's directory, where they are local.
    """
    file = registry.db.location.file
    database_files = [f"{file}{suffix}" for suffix in ("", "-wal", "-shm", ".lock")] if file else []
    if file and git_ignore.is_generated_ignore_file(ignore_file := file.with_name(".gitignore")):
        database_files.append(str(ignore_file))
    return replace(
        project, registry_files=(*database_files, *[registry.store_url] * ("://" not in registry.store_url))
    )


def select_data_files(paths: Iterable[str], splits: Collection[Split]) -> tuple[str, ...]:
    """Return those `paths` that may hold examples, as opposed to settings or code.

    The result is empty if no split is held out, or if there are more than `_MAX_DATA_FILES` candidates.

    Args:
        paths: The files that a study's data loader read.
        splits: The splits that the loader returned.
    """
    if not any(split.held_out for split in splits):
        return ()
    candidates = {
        path
        for path in paths
        if path.endswith(".json") or not path.endswith(SOURCE_SUFFIXES + _COMPILED_SUFFIXES)
    }
    # The files of a `Files` column are tracked separately, for each split.
    candidates.difference_update(*(column_paths for split in splits for column_paths in split.files.values()))
    if len(candidates) > _MAX_DATA_FILES:
        return ()
    return tuple(sorted(path for path in candidates if _may_hold_examples(Path(path), splits)))


def _may_hold_examples(file: Path, splits: Collection[Split]) -> bool:
    """Return whether `file` is large enough to contain the smallest held-out split in `splits`.

    This tells data files from small text files, such as a prompt or a list of class names.
    """
    with suppress(OSError):
        if file.stat().st_size > _SMALL_FILE_BYTES:
            return file.is_file()
        content, min_example_count = file.read_bytes(), min(split.n for split in splits if split.held_out)
        if file.suffix == ".json":
            return content.count(b",") + 1 >= max(min_example_count, sum(split.n for split in splits) // 2)
        return b"\0" in content or len(content.splitlines()) >= min_example_count
    return False
