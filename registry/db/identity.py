"""Queries for the registry's unique ID, and for its key-value settings.

The settings are not part of the ledger, and are omitted when the registry is exported.
"""

from sqlalchemy import Connection, select

from registry.db import ledger
from registry.db.queries import fetch_scalar
from registry.db.schema import origin, setting
from registry.model.states import EventKind


def list_registry_ids(connection: Connection) -> list[str]:
    """Return the registry IDs in the table `origin`, in ledger order. An intact registry has exactly one."""
    return list(connection.scalars(select(origin.c.registry_id).order_by(origin.c.event, origin.c.seq)))


def record_registry_creation(connection: Connection, registry_id: str) -> None:
    """Append the CREATE event, which assigns `registry_id` to this registry."""
    ledger.append_event(connection, EventKind.CREATE, "registry", {origin: [{"registry_id": registry_id}]})


def get_store_url(connection: Connection) -> str | None:
    """Return the URL of the registry's file store, as saved in the database, or None if none is saved."""
    return _get_setting(connection, "store")


def save_store_url(connection: Connection, url: str) -> None:
    """Save `url` as the location of the registry's file store, unless a location is already saved."""
    _insert_setting_if_absent(connection, "store", url)


def get_first_run_location(connection: Connection, version_id: int) -> str | None:
    """Return where study version `version_id` first ran, or None if that was not saved.

    The value has the form "HOST:DIRECTORIES": the host name, and the directories of the installed code. It is
    stored in the registry's settings under the key "home of VERSION_ID".
    """
    return _get_setting(connection, f"home of {version_id}")


def save_first_run_location(connection: Connection, version_id: int, installation: str) -> None:
    """Save where study version `version_id` first ran, unless that is already saved.

    Args:
        installation: The host name and the directories of the installed code, as "HOST:DIRECTORIES".
    """
    _insert_setting_if_absent(connection, f"home of {version_id}", installation)


def _get_setting(connection: Connection, name: str) -> str | None:
    return fetch_scalar(str, connection, select(setting.c.value).where(setting.c.name == name))


def _insert_setting_if_absent(connection: Connection, name: str, value: str) -> None:
    if _get_setting(connection, name) is None:
        connection.execute(setting.insert().values(name=name, value=value))
