"""Resolves a path, a name or a `Study` to the location of its protocol."""

from pathlib import Path
from typing import NamedTuple

from registry.db.studies.versions import get_study_settings, list_version_names
from registry.disks import is_directory, is_regular_file, list_directory, path_exists
from registry.errors import InputError, suggest_name
from registry.handle import Registry
from registry.protocol import python_studies, toml_files
from registry.protocol.paths import is_protocol_path
from registry.protocol.python_studies import StudyDefinition


class ProtocolOrigin(NamedTuple):
    """Where a study's protocol is defined: a built-in protocol, a TOML file or Python code."""

    location: str  # a built-in name, or the path of a file
    study: str  # the name in the protocol, or the name that the study was registered under
    definition: StudyDefinition | None  # if it is declared in Python


def resolve_protocol(registry: Registry | None, study: str | StudyDefinition) -> ProtocolOrigin:
    """Locate the protocol of `study`, which is a study's name, a path, or a study declared in Python.

    If the protocol is in a Python file, that file is executed.

    Raises:
        InputError: `study` is no built-in study, registered study or readable protocol file.
    """
    if isinstance(study, StudyDefinition):
        return ProtocolOrigin(str(study.origin), str(study.document["name"]), study)
    location, is_path_argument = _locate_protocol(registry, study), is_protocol_path(study)
    if location.endswith(".py") and (is_path_argument or path_exists(Path(location))):
        definition = python_studies.load_python_study(Path(location), study)
        return ProtocolOrigin(
            location, str(definition.document["name"]) if is_path_argument else study, definition
        )
    return ProtocolOrigin(
        location, toml_files.read_study_name(Path(location)) if is_path_argument else study, None
    )


def _list_toml_files(directory: Path) -> list[str]:
    return [path.name for path in list_directory(directory) if path.name.endswith(".toml")]


def _locate_protocol(registry: Registry | None, study: str) -> str:
    if is_protocol_path(study):
        path = Path(study).expanduser().resolve()
        if is_directory(path):
            protocols = [name for name in _list_toml_files(path) if name != "pyproject.toml"]
            if len(protocols) != 1:
                raise InputError(
                    f"{study} is a directory with {len(protocols)} protocols. Name a .toml file in it."
                )
            path /= protocols[0]
        return str(path)
    known_names = list(toml_files.find_built_in_protocols())
    if registry:
        with registry.db.read() as connection:
            if settings := get_study_settings(connection, study):
                return settings.relocate_paths(registry.db.location.project).origin
            known_names += [version_name.plain for version_name in list_version_names(connection)]
    if study in known_names:
        return study
    for candidate in (f"{study}.toml", f"./{study}"):
        if is_regular_file(path := Path(candidate)) or (is_directory(path) and _list_toml_files(path)):
            return _locate_protocol(registry, candidate)
    raise InputError(
        f'"{study}" is no built-in study, registered study or .toml file. {suggest_name(study, known_names)}'
    )
