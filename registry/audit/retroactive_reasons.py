"""Finds and records missing retroactive reasons.

A reason is a fact that lowers the standing of a held-out result to exploratory. It is retroactive if it was
discovered only after the opening.
"""

from collections.abc import Collection

from sqlalchemy import Connection

from registry.claims import verdicts
from registry.db.seal.caveats import find_versions_with_caveats, get_last_caveat_event
from registry.db.seal.claims import get_verdict_cutoff_event
from registry.db.studies.versions import get_version_row, list_version_ids
from registry.handle import Registry
from registry.integrity.checks import Check, Problem, passes_check
from registry.model.caveats import RETROACTIVE_REASONS
from registry.seal.caveats import retroactive
from registry.store.store import Store


def check_retroactive_reasons(connection: Connection, store: Store, candidate_ids: Collection[int]) -> Check:
    """Find results whose standing should be lower because of a fact discovered after the opening.

    Such a fact is called a retroactive reason.

    Args:
        candidate_ids: The IDs of the study versions to check.

    Returns:
        A `Check` that lists a problem for each retroactive reason that has not been recorded, and for each
        study whose stored verdicts do not yet reflect a recorded reason.
    """
    check = Check("Hindsight", "reasons that came to light after an opening")

    def add_missing_reason_problems() -> bool:
        for missing in retroactive.find_missing_reasons(connection, store, candidate_ids):
            description = (
                f"held-out results of {missing.version.label} lack a reason: {missing.reason.text}. "
                "`sealbook repair` records it, which makes them exploratory."
            )
            check.problems.append(Problem(description, jobs=frozenset(missing.job_ids)))
        for study in _list_studies_with_outdated_verdicts(connection, candidate_ids):
            description = (
                f"the verdicts of {study} lack a reason that was found later. `sealbook repair` adds it."
            )
            check.problems.append(Problem(description))
        return True

    if not passes_check(add_missing_reason_problems):
        check.skipped = "the rows are damaged"  # the ledger checks report that damage
    return check


def apply_retroactive_reasons(registry: Registry) -> list[str]:
    """Lower the standing of results for which a disqualifying fact was discovered after their opening.

    This records each fact that `check_retroactive_reasons` reports as missing, and recomputes the affected
    verdicts.

    Returns:
        A message for the user about each fact that was recorded.
    """
    missing_reasons = retroactive.record_missing_reasons(registry)
    for study in registry.db.read_with_retry(
        lambda connection: _list_studies_with_outdated_verdicts(
            connection, list_version_ids(connection, None)
        )
    ):
        verdicts.update_verdicts(registry, study)
    return [
        f"Held-out results of {missing.version.label} are exploratory: {missing.reason.text}."
        for missing in missing_reasons
    ]


def _list_studies_with_outdated_verdicts(connection: Connection, candidate_ids: Collection[int]) -> list[str]:
    studies = {
        get_version_row(connection, version_id).study
        for version_id in find_versions_with_caveats(connection, candidate_ids, RETROACTIVE_REASONS)
    }
    return sorted(
        study
        for study in studies
        if any(
            0
            < get_verdict_cutoff_event(connection, version_id)
            < get_last_caveat_event(connection, version_id, RETROACTIVE_REASONS)
            for version_id in list_version_ids(connection, study)
        )
    )
