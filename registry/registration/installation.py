"""Prevents hosts with different installed code from replacing each other's versions of a study.

On a shared registry, each such host would otherwise register a new version whenever it ran the study. So only
the installation (host name and package directories) that first ran a version may replace it freely, and any
other needs an amendment. This guards against mistakes and not against fraud, so the installation is recorded
outside the ledger.
"""

import socket

from sqlalchemy import Connection

from registry.db.identity import get_first_run_location, save_first_run_location
from registry.db.studies.versions import get_study_settings
from registry.model.version import Version
from registry.protocol import toml_files
from registry.registration import changes
from registry.registration.draft import Draft


def record_installation(connection: Connection, draft: Draft, version_id: int) -> None:
    """Record this host's name and package directories as the first to run the study version `version_id`.

    Args:
        draft: The study's definition. The directories are those of the installed packages whose code it runs,
            and nothing is recorded if there are none.
    """
    if installation_id := _get_installation_id(draft):
        save_first_run_location(connection, version_id, installation_id)


def find_installation_conflict(connection: Connection, draft: Draft) -> str | None:
    """Return an error message if `draft` conflicts with the code installed elsewhere, or else None.

    `draft` is a study's definition on this host. It conflicts if all of these hold: the database is shared
    (it is not SQLite), this host's installed packages would change the study, and the study's latest version
    was first run from a different host or package directory. Registering it then requires an amendment.
    """
    if connection.dialect.name == "sqlite" or draft.previous is None or not draft.is_new:
        return None
    first_installation_id = get_first_run_location(connection, draft.previous.id)
    installation_id = _get_installation_id(draft)
    if first_installation_id == installation_id or not _has_installed_package_changed(
        connection, draft, draft.previous
    ):
        return None
    return (
        f"the installed source of {draft.protocol.name} differs between {installation_id} and "
        f"{first_installation_id or 'the host that registered it'}: "
        f"{'; '.join(changes.describe_draft_changes(connection, draft)[:8])}.\n"
        'Install the same release here, or make this a new version with --amend "reason".'
    )


def _get_installation_id(draft: Draft) -> str | None:
    directories = sorted({code.import_root for code in draft.sources if code.uses_installed_package})
    return f"{socket.gethostname()}:{','.join(directories)}" if directories else None


def _has_installed_package_changed(connection: Connection, draft: Draft, old: Version) -> bool:
    installed = {code.function: code.sha256 for code in draft.sources if code.uses_installed_package}
    if any(installed.get(function, digest) != digest for function, digest in old.source_hashes.items()):
        return True
    old_settings, new_settings = get_study_settings(connection, old.study), draft.settings
    same_options = old_settings is not None and (old_settings.origin, old_settings.overrides) == (
        new_settings.origin,
        new_settings.overrides,
    )
    return (
        same_options
        and new_settings.origin in toml_files.find_built_in_protocols()
        and old.protocol_sha256 != draft.protocol_sha256
    )
