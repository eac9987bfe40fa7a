"""Detects files that the user keeps private, such as credentials and files that git ignores.

The registry stores only the hashes of such files, never their content.
"""

from collections.abc import Collection
from pathlib import Path

from registry.project import git
from registry.project.boundary import is_secret_path_name


def has_credential_name(path: Path, project_directory: Path) -> bool:
    """Return whether the file `path`, or its directory within the project, has a credential-like name."""
    return is_secret_path_name(path.name) or (
        is_secret_path_name(path.parent.name) and not project_directory.is_relative_to(path.parent)
    )


def find_private_files(paths: Collection[Path], project_directory: Path) -> set[Path]:
    """Return the subset of `paths` that the user appears to keep private.

    A file is private if git ignores it, or if git does not track it and its name suggests credentials. The
    first rule is not applied if git would ignore even a Python module in `project_directory`, since the whole
    project is then probably ignored.
    """
    if not paths:
        return set()
    real_paths = {path.resolve(): path for path in paths}
    probe = project_directory.resolve() / "module.py"
    ignored = git.find_ignored_paths([probe, *real_paths])
    credential_paths = [
        real_path for real_path, path in real_paths.items() if has_credential_name(path, project_directory)
    ]
    untracked = {path for path in credential_paths if not git.is_tracked(path)}
    return {real_paths[path] for path in (untracked if probe in ignored else untracked | ignored)}
