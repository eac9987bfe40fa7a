"""Decides which files belong to a user's project, and converts their paths to and from relative form."""

import fnmatch
import glob
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from registry.formats.project_files import SOURCE_SUFFIXES
from registry.model.project import Project
from registry.project.code_ownership import SEALBOOK_DIRECTORIES, SEALBOOK_HOME
from registry.project.startup.sealbook_journal import resolve_directory
from registry.store.user_directories import get_cache_directory


def _compile_globs(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns.split())), re.IGNORECASE)


_SECRET_DIRECTORIES = ".aws .azure .docker .gnupg .kaggle .kube .ssh .secrets secrets"
_EXCLUDED_DIRECTORY_PATTERN = _compile_globs(
    ".git .hg .svn .sealbook .venv .tox .nox site-packages dist-packages node_modules *.egg-info *.dist-info "
    "__pycache__ .cache .*_cache .hypothesis .ipynb_checkpoints torchinductor_* sealbook-source-* "
    + _SECRET_DIRECTORIES
)
_CREDENTIAL_FILE_PATTERN = _compile_globs(
    ".env .env.* .envrc *.env .netrc _netrc .pgpass .pypirc .git-credentials *.pem *.key *.p12 *.pfx "
    "id_rsa* id_ecdsa* id_ed25519* credentials credentials.* *[-_.]credentials.* secret.* secrets.* "
    ".secrets* *[-_.]secrets.* client_secret* service[-_]account* kaggle.json token .token token.json "
    "*api[-_]key*"
)
_CONFIG_NAME_PATTERN = re.compile(r"(^|[/_.-])(conf|configs?|settings|h?params)[/_.-]", re.IGNORECASE)


def is_source_or_config(name: str) -> bool:
    """Return whether the project file `name` is source or a config, and so probably written by a person.

    A JSON file counts only if its path suggests a config, since most JSON is program output.
    """
    if name.endswith(".json"):
        return bool(_CONFIG_NAME_PATTERN.search(name))
    return name.endswith(SOURCE_SUFFIXES)


def is_secret_path_name(name: str) -> bool:
    """Return whether a file or directory called `name` is likely to hold credentials."""
    return bool(_CREDENTIAL_FILE_PATTERN.match(name)) or name.lower() in _SECRET_DIRECTORIES.split()


def is_excluded_directory_name(name: str) -> bool:
    """Return whether a directory called `name`, such as `.git`, is excluded from every project."""
    return bool(_EXCLUDED_DIRECTORY_PATTERN.match(name))


class ProjectBoundary:
    """Decides which files and directories belong to the user's `project`.

    The registry's own files, caches, credentials and the Python installation never belong to it. This class
    also converts between absolute paths and paths relative to the project's root, which are what the registry
    records.
    """

    def __init__(self, project: Project) -> None:
        self.project = project
        self._root = project.root.rstrip("/") + "/"
        excluded_paths = [
            *map(os.path.realpath, project.registry_files),
            os.path.realpath(get_cache_directory()),
        ]
        excluded_paths += _list_system_directories()
        # A path is excluded if, with a slash appended, it starts with one of these.
        prefixes = [f"{path}/" for path in excluded_paths] + [os.path.expanduser("~/.")]
        self.excluded_prefixes = tuple(prefix for prefix in prefixes if not self._root.startswith(prefix))

    def list_root_directories(self) -> list[str]:
        """Return the top-level directories that may contain the project's files.

        The candidates are the project's root, the working directory and the entries of `sys.path`, in that
        order. A candidate is skipped if it cannot belong to the project, or is inside an earlier one.
        """
        import_roots = [path for path in map(os.path.abspath, sys.path) if path != str(SEALBOOK_HOME)]
        roots: list[str] = []
        for path in [os.path.realpath(self.project.root), os.getcwd(), *map(resolve_directory, import_roots)]:
            is_new = not f"{path}/".startswith(tuple(f"{root}/" for root in roots))
            if is_new and path != "/" and os.path.isdir(path) and self.includes_directory(path):
                roots.append(path)
        return roots

    def to_recorded_name(self, path: str) -> str:
        """Return the absolute `path` as the registry records it, relative to the project's root."""
        name = path[len(self._root) :] if path.startswith(self._root) else os.path.relpath(path, self._root)
        return name.encode(errors="backslashreplace").decode()

    def to_absolute_path(self, name: str) -> str:
        """Return the absolute path for `name`, a path relative to the project's root."""
        return os.path.normpath(self._root + name) if name.startswith("..") else self._root + name

    def includes_directory(self, path: str) -> bool:
        """Return whether files in the directory at the absolute `path` can belong to the project."""
        return not (path + "/").startswith(self.excluded_prefixes) and _has_no_excluded_component(
            self.to_recorded_name(path)
        )

    def includes_file(self, path: str) -> bool:
        """Return whether the file at the absolute `path` can belong to the project."""
        directory, _, file_name = path.rpartition("/")
        return self.includes_directory(directory or "/") and self.includes_directory_entry(path, file_name)

    def includes_directory_entry(self, path: str, file_name: str) -> bool:
        """Return whether the file at the absolute `path`, named `file_name`, can belong to the project.

        Unlike `includes_file`, this assumes that the caller has already checked the file's directory.
        """
        # A module such as credentials.py may hold code too, so an edit to it must be noticed.
        is_credential = _CREDENTIAL_FILE_PATTERN.match(file_name) and not file_name.endswith(".py")
        return not (is_credential or (path + "/").startswith(self.excluded_prefixes))

    def list_declared_files(self, patterns: Sequence[str]) -> list[str]:
        """Return the sorted absolute paths of the files that match any of the glob `patterns`.

        The patterns come from a stage's `files` setting, which declares files that the stage depends on.
        """
        return sorted({path for pattern in patterns for path in self.expand_pattern(pattern)})

    def expand_pattern(self, pattern: str) -> Iterator[str]:
        """Yield the absolute paths of the files that match the glob `pattern`.

        Credential files and bytecode caches are skipped.

        A pattern that matches a directory matches everything under it.
        """
        for expanded_pattern in map(os.path.expanduser, (pattern, f"{pattern}/**")):
            for match in glob.iglob(expanded_pattern, root_dir=self.project.folder, recursive=True):
                path = os.path.normpath(os.path.join(self.project.folder, match))
                if (
                    os.path.isfile(path)
                    and "/__pycache__/" not in path
                    and not _CREDENTIAL_FILE_PATTERN.match(Path(path).name)
                ):
                    yield path

    def compile_ignore_patterns(self, patterns: Sequence[str]) -> re.Pattern[str]:
        """Compile the glob `patterns` to one regular expression for paths relative to the project's root.

        The patterns come from a stage's `ignore` setting. Unlike in a shell, `*` also matches slashes.
        """
        directory = glob.escape(self.project.folder)
        expressions = []
        for pattern in patterns:
            path = os.path.normpath(os.path.join(directory, os.path.expanduser(pattern).replace("**/", "*")))
            name = os.path.relpath(path, glob.escape(self._root))
            expressions += [fnmatch.translate(name), fnmatch.translate(f"{name}/*")]
        return re.compile("|".join(expressions) or "(?!)")


@cache
def _has_no_excluded_component(name: str) -> bool:
    return not any(map(_EXCLUDED_DIRECTORY_PATTERN.match, name.split("/")))


@cache
def _list_system_directories() -> list[str]:
    python_paths = [
        sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")
    ]
    system_paths = ["/dev", "/etc", "/proc", "/sys"]
    return list(
        map(
            os.path.realpath,
            [sys.prefix, sys.base_prefix, *python_paths, *SEALBOOK_DIRECTORIES, *system_paths],
        )
    )
