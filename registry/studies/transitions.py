"""Derives a study version's lifecycle state from the database, and the actions that the state allows."""

from sqlalchemy import Connection

from registry.db.seal.openings import get_freeze_hash, get_unauthorized_job_keys, list_study_openings
from registry.model import study_state
from registry.model.study_state import StudyAction, StudyState
from registry.model.version import Version


def get_study_state(connection: Connection, version: Version) -> StudyState:
    """Return the lifecycle state of `version`, such as developing, frozen, opened or amended.

    The state depends on whether the version is frozen, whether any version of its study has been opened, and
    whether the version has held-out jobs that still need an opening.
    """
    is_frozen = get_freeze_hash(connection, version.id) is not None
    if not list_study_openings(connection, version.study):
        return StudyState.FROZEN if is_frozen else StudyState.DEVELOPING
    if not is_frozen:
        return StudyState.AMENDED
    return StudyState.REFROZEN if get_unauthorized_job_keys(connection, version.id) else StudyState.OPENED


def version_allows_action(connection: Connection, version: Version, action: StudyAction) -> bool:
    """Return whether the current state of `version` allows `action`."""
    return study_state.has_transition(get_study_state(connection, version), action)
