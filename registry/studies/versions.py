"""Loads registered study versions from the database."""

import json

from sqlalchemy import Connection

from registry.db.studies.jobs import get_code_by_stage, list_replacement_job_contexts
from registry.db.studies.versions import get_current_version_id, get_version_row, get_version_splits
from registry.model.data import Split
from registry.model.protocol import Protocol
from registry.model.version import Version
from registry.studies import releases


def load_current_version(connection: Connection, study: str) -> Version | None:
    """Return the current version of `study`, or None if the study is not registered."""
    version_id = get_current_version_id(connection, study)
    return None if version_id is None else load_version(connection, version_id)


def load_version_protocol(connection: Connection, version_id: int) -> Protocol:
    """Return the stored protocol of the version `version_id`."""
    return Protocol.model_validate(json.loads(get_version_row(connection, version_id).protocol))


def load_version(connection: Connection, version_id: int) -> Version:
    """Return the version `version_id`, with its protocol, split metadata, source hashes and release."""
    row = get_version_row(connection, version_id)
    return Version(
        id=row.id,
        study=row.study,
        number=row.number,
        protocol=Protocol.model_validate(json.loads(row.protocol)),
        protocol_sha256=row.protocol_sha256,
        loader_sha256=row.loader_sha256,
        facts=row.facts,
        fingerprint=row.fingerprint,
        splits={
            name: Split(
                name, split.held_out, split.n, split.sha256, tuple(json.loads(split.identity_columns))
            )
            for name, split in get_version_splits(connection, version_id).items()
        },
        code=get_code_by_stage(connection, version_id),
        release=releases.get_version_release(connection, version_id),
        changes={
            change["of"]: change
            for context in list_replacement_job_contexts(connection, version_id)
            for change in json.loads(context).get("changes", ())
        },
    )
