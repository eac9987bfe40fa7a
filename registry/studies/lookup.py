"""Resolves a study argument (a name, `name@number` or a path) to a registered version."""

from pathlib import Path

from sqlalchemy import Connection

from registry.db.studies.versions import list_version_names
from registry.errors import InputError, suggest_name
from registry.model.version import VersionName
from registry.protocol.paths import is_protocol_path


def resolve_version(connection: Connection, study: str) -> VersionName:
    """Return the version that `study` refers to: a name, `name@number`, or the path of a protocol.

    Raises:
        InputError: The protocol cannot be read or has no name, or the study is not registered.
    """
    if is_protocol_path(study):
        from registry.protocol.python_studies import load_protocol_document

        if "name" not in (document := load_protocol_document(Path(study).expanduser())):
            raise InputError(f'{study}: "name" is missing.')
        study = str(document["name"])
    return resolve_version_name(connection, study)


def resolve_version_name(connection: Connection, study: str) -> VersionName:
    """Return the version that `study` (a name or `name@number`) refers to, without reading any file.

    Raises:
        InputError: No such study is registered.
    """
    candidates = list_version_names(connection)
    for candidate in candidates:
        if study in (candidate.study, f"{candidate.plain}@{candidate.version}"):
            return candidate
    suggestion = suggest_name(study, (candidate.study for candidate in candidates))
    raise InputError(f'No study named "{study}" has been run in this registry. {suggestion}')
