"""Git queries about a project. Outside a work tree, or without git, each returns an empty result."""

import os
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path


def find_work_tree(directory: Path) -> Path | None:
    """Return the root of the git work tree that contains `directory`, or None."""
    return next(
        (ancestor for ancestor in (directory, *directory.parents) if (ancestor / ".git").exists()), None
    )


def read_git_state(directory: Path) -> tuple[str | None, int | None]:
    """Return the commit checked out at `directory`, and 1 if the work tree is dirty or else 0.

    Both are None outside a work tree, and before the first commit.
    """
    if not (lines := _run_git(directory, "status", "--porcelain=v2", "--branch").splitlines()):
        return None, None
    commit = lines[0].split()[-1].decode()
    changed = [line for line in lines if not line.startswith(b"#") and not line.endswith(b".sealbook/")]
    return (commit, int(bool(changed))) if commit.isalnum() else (None, None)


def list_tracked_files(directory: Path) -> set[str]:
    """Return the files under `directory` that git tracks, relative to it."""
    return set(os.fsdecode(_run_git(directory, "ls-files", "-z")).split("\0")[:-1])


def is_tracked(path: Path) -> bool:
    """Return whether git tracks the file at `path`."""
    return bool(_run_git(path.parent, "--literal-pathspecs", "ls-files", "--", path.name))


def find_ignored_paths(paths: Iterable[Path]) -> set[Path]:
    """Return the subset of `paths` that git ignores and does not track.

    Each path must be absolute and free of symlinks, as after `Path.resolve`, but need not exist.
    """
    by_work_tree = defaultdict(list)
    for path in paths:
        if root := find_work_tree(path.parent):
            by_work_tree[root].append(os.fsencode(path))
    return {
        Path(os.fsdecode(name))
        for root, names in by_work_tree.items()
        for name in _run_git(root, "check-ignore", "-z", "--stdin", stdin=b"\0".join(names)).split(b"\0")[:-1]
    }


def find_exclude_file(directory: Path) -> tuple[Path, str] | None:
    """Locate the `info/exclude` file of the git repository that contains `directory`.

    Returns:
        That file's path, and the path of `directory` relative to the work tree's root, such as "a/b/". The
        result is None if `directory` is not in a work tree.
    """
    output = _run_git(directory, "rev-parse", "--git-path", "info/exclude", "--show-prefix")
    lines = os.fsdecode(output).split("\n")
    return (directory / lines[0], lines[1]) if len(lines) == 3 else None


def _run_git(directory: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    if find_work_tree(directory) is None:
        return b""
    command = ["git", "--no-optional-locks", "-C", str(directory), *arguments]
    try:
        return subprocess.run(command, input=stdin, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return b""
