"""Locating a study version's project directory on this host, and calling its stored data loader there."""

import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from registry.db.attempts.reruns import has_run_on_host, list_settings_history
from registry.db.studies.sources import get_source_file_hashes
from registry.errors import RefusedError, SealbookError
from registry.handle import Registry
from registry.log import get_logger
from registry.model.data import Split
from registry.model.project import Project
from registry.model.settings import StudySettings
from registry.model.source import Source, is_built_in_function, is_installed_function
from registry.model.version import Version
from registry.protocol import toml_files
from registry.protocol.python_studies import load_protocol_document
from registry.protocol.validation import validate_protocol
from registry.source.importer import require_installed_source_unchanged
from registry.splits import loading
from registry.studies import projects, versions

logger = get_logger(__name__)


@dataclass(frozen=True)
class LocalProject:
    """A registered version of a study, with the location of its project directory on this host."""

    version: Version
    project: Project
    protocol_path: Path | None  # None if the protocol file is not on this host
    settings_history: list[StudySettings]  # newest first
    stage_directories: dict[str, str]  # the directory of each stage's source
    is_foreign: bool  # the study's code is known only from the registry, and has never run on this host

    @classmethod
    def from_version(cls, registry: Registry, version_id: int) -> "LocalProject":
        """Locate the project directory of the study version `version_id` on this host.

        If the project and the registry have been moved together, the recorded paths are adjusted to match.
        """
        location = registry.db.location
        with registry.db.read() as connection:
            version = versions.load_version(connection, version_id)
            history = list_settings_history(connection, version.study)
            has_run = has_run_on_host(connection, version_id, socket.gethostname())
        moved = [settings.relocate_paths(location.project) for settings in history]
        origin = toml_files.find_built_in_protocols().get(moved[0].origin, Path(moved[0].origin))
        has_directory = moved[0].origin not in toml_files.find_built_in_protocols() and origin.parent.is_dir()
        project = (
            projects.locate_project(origin.parent)
            if has_directory
            else projects.build_default_project(location)
        )
        stage_directories = {
            stage: _relocate_directory(directory, original, relocated)
            for original, relocated in zip(history[::-1], moved[::-1], strict=True)
            for stage, directory in original.folders.items()
        }
        is_foreign = not (has_directory or has_run or all(map(is_built_in_function, version.source_hashes)))
        protocol_path = origin if origin.is_file() else None
        return cls(
            version,
            projects.add_registry_files(project, registry),
            protocol_path,
            moved,
            stage_directories,
            is_foreign,
        )

    def get_stage_directory(self, stage: str) -> str:
        """Return the source directory of `stage`, or the project's directory if that does not exist."""
        directory = self.stage_directories.get(stage)
        return directory if directory and Path(directory).is_dir() else self.project.folder

    @property
    def import_roots(self) -> list[Path]:
        """The distinct directories from which the version's modules may have been imported."""
        directories = [self.project.folder, *self.stage_directories.values(), self.project.root]
        return [Path(directory) for directory in dict.fromkeys(directories) if directory]

    @property
    def working_directory(self) -> Path:
        """A guess at the working directory in which the study's jobs first ran, since it is not recorded.

        The guess is the current directory if that is inside the study's project, or is the project directory
        that the registry recorded for the study. Otherwise it is the directory of the study's protocol file.
        """
        current_directory, registry_project = Path.cwd(), self.settings_history[0].project
        if current_directory.is_relative_to(self.project.root) or str(current_directory) == registry_project:
            return current_directory
        return Path(self.project.folder)

    def iter_loaded_splits(self, registry: Registry) -> Iterator[dict[str, Split]]:
        """Run the study's data loader from its source in the file store, and yield the data that it returns.

        The loader is called once for each value that the study has used for the loader's `path` argument.
        Calls that fail are skipped.

        Yields:
            The data splits of each successful call, by split name.

        Raises:
            SealbookError: Every call failed. The error of the first call is raised.
        """
        if (spec := self.version.protocol.data) is None:
            return
        errors, paths = [], self._list_data_paths()
        sources = list(self._iter_loader_sources(registry, spec.load))
        for source, path in ((source, path) for source in sources for path in paths):
            data_spec = spec.model_copy(update={"args": spec.args | ({} if path is None else {"path": path})})
            try:
                yield loading.run_loader(data_spec, source, Path(self.project.folder)).splits
            except SealbookError as error:
                errors.append(error)
        if errors and len(errors) == len(sources) * len(paths):
            raise errors[0]

    @property
    def loader_path(self) -> Path | None:
        """The path of the data loader's Python file, as the study's TOML file gives it.

        It is None if the TOML file names no such file. It is also None for a study defined in Python, because
        that study would have to be executed to find its loader.
        """
        is_python = self.protocol_path and self.protocol_path.suffix == ".py"
        file = "" if is_python else self._protocol_data_table.get("load", "").rpartition(":")[0]
        return Path(file) if file.endswith(".py") else None

    @cached_property
    def _protocol_data_table(self) -> toml_files.Document:
        """The `[data]` table of the study's protocol file on this host, or `{}` if it cannot be read.

        The file is needed because the registry's copy of the table omits directory names and the `path`
        argument.
        """
        try:
            if self.protocol_path and (document := load_protocol_document(self.protocol_path)).get("data"):
                validate_protocol(document, self.protocol_path.name)
                return dict(document["data"])
        except SealbookError as error:
            logger.debug("Cannot read the protocol %s: %s", self.protocol_path, type(error).__name__)
        return {}

    def _list_data_paths(self) -> list[str | None]:
        declared = self._protocol_data_table.get("args", {}).get("path")
        paths = [
            settings.data_path
            or (settings.data_read and os.path.normpath(Path(self.project.folder, settings.data_read)))
            or declared
            for settings in self.settings_history
        ]
        return list(dict.fromkeys([*paths, *[declared] * bool(declared)]))

    def _iter_loader_sources(self, registry: Registry, load: str) -> Iterator[Source]:
        """Yield the stored source code of each candidate for the data loader `load`, such as "data.py:load".

        There can be several candidates, because `load` names the loader's file without its directory.
        """
        hashes = registry.db.read_with_retry(
            lambda connection: get_source_file_hashes(connection, self.version.loader_sha256)
        )
        files = {path: registry.store.get(digest) for path, digest in hashes.items()}
        if is_installed_function(load):
            yield Source(load, files, "", from_other_release=needs_stored_source(load, hashes))
            return
        name, _, function = load.rpartition(":")
        roots = [*(self.loader_path.parents if self.loader_path else ()), *self.import_roots]
        for path in (path for path in files if PurePosixPath(path).name == name):
            root = next((root for root in roots if (root / path).is_file()), self.project.folder)
            yield Source(f"{path}:{function}", files, str(root))


def needs_stored_source(function: str, hashes: dict[str, str]) -> bool:
    """Return whether `function` is in an installed package whose files have changed since it was registered.

    If so, it must be run from the copy of its source in the registry's store.

    Args:
        function: The function's reference, as "module:name".
        hashes: The registered hash of each of its source files, by path.
    """
    try:
        require_installed_source_unchanged(function, hashes)
    except RefusedError:
        return True
    return False


def _relocate_directory(directory: str, original: StudySettings, relocated: StudySettings) -> str:
    """Return the path that `directory` has after it was moved along with the study's protocol file.

    Args:
        original: The study's settings with the protocol file's old path.
        relocated: The study's settings with the protocol file's new path.
    """
    if not directory or original.origin == relocated.origin:
        return directory
    return os.path.normpath(
        Path(relocated.origin).parent / os.path.relpath(directory, Path(original.origin).parent)
    )
