"""Queries for project snapshots, and for earlier openings of a study version's held-out examples.

A project snapshot lists the hashes of the user's project files at a freeze or an opening.
"""

from collections.abc import Mapping
from enum import StrEnum

from sqlalchemy import Connection, select

from registry.db.ledger import Rows
from registry.db.queries import fetch_scalar
from registry.db.schema import prior_opening, snapshot


class SnapshotPhase(StrEnum):
    """When a snapshot of the project's files was taken: at a version's freeze or at its opening."""

    FREEZE = "freeze"
    OPENING = "opening"


def get_snapshot_hash(connection: Connection, version_id: int, phase: SnapshotPhase) -> str | None:
    """Return the hash of the stored list of project files from the freeze or opening of version `version_id`.

    `phase` selects the freeze or the opening. Return None if no list was recorded then.
    """
    query = select(snapshot.c.sha256).where(
        snapshot.c.version_id == version_id, snapshot.c.moment == phase.value
    )
    return fetch_scalar(str, connection, query)


def build_snapshot_rows(version_id: int, phase: SnapshotPhase, sha256: str | None) -> Rows:
    """Return the rows to insert into the table `snapshot` for the freeze or opening of version `version_id`.

    Args:
        sha256: The hash of the stored list of project files. If it is None there is no row, and otherwise
            one.
    """
    return [{"version_id": version_id, "moment": phase.value, "sha256": sha256}] if sha256 else []


def get_prior_openings(connection: Connection, version_id: int) -> dict[str, set[int]]:
    """Return the study versions that opened the held-out examples of version `version_id` before it did.

    Returns:
        The IDs of those versions, by the name of the held-out split of `version_id` that has such examples.
    """
    query = select(prior_opening.c.split, prior_opening.c.opened_version_id)
    version_ids_by_split: dict[str, set[int]] = {}
    for split, opened_version_id in connection.execute(query.where(prior_opening.c.version_id == version_id)):
        version_ids_by_split.setdefault(split, set()).add(opened_version_id)
    return version_ids_by_split


def build_prior_opening_rows(version_id: int, version_ids_by_split: Mapping[str, set[int]]) -> Rows:
    """Return rows for the table `prior_opening`, which records earlier openings of held-out examples.

    Args:
        version_id: The study version that is being opened.
        version_ids_by_split: For each of its held-out splits, the IDs of the study versions that have already
            opened examples of that split.
    """
    return [
        {"version_id": version_id, "split": split, "opened_version_id": opened_version_id}
        for split, opened_version_ids in version_ids_by_split.items()
        for opened_version_id in sorted(opened_version_ids)
    ]
