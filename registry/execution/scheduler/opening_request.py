"""Building the request for an opening, with the cost and warnings that `run --open` shows beforehand."""

from sqlalchemy import Connection

from registry.claims import lint
from registry.db.seal.openings import find_previous_frozen_version
from registry.execution.scheduler import plan
from registry.handle import Registry
from registry.model.version import Version
from registry.registration import changes
from registry.registration.draft import Draft
from registry.seal.unsealing import OpeningRequest
from registry.studies import versions

_MAX_LISTED_CHANGES = 20


def build_opening_request(
    registry: Registry, draft: Draft, version: Version, *, just_frozen: bool
) -> OpeningRequest:
    """Return the request to open the held-out data of `version`, with the worst-case cost and any warnings.

    Args:
        draft: The loaded study from which `version` was registered.
        just_frozen: Whether the current command froze `version`. If so, the user has not reviewed this
            freeze, and the request also lists the study's changes since its previous freeze.
    """
    # The opening happens only once, so all the held-out work must fit the budget, even with --until.
    cost = plan.build_run_plan(registry, draft, plan.RunScope(retry=True)).get_worst_case_costs(
        held_out_only=True
    )
    with registry.db.read() as connection:
        change_lines = _describe_changes_since_freeze(connection, version) if just_frozen else []
        return OpeningRequest(
            cost, change_lines, list(lint.lint_claims(connection, draft, is_rehearsal=False))
        )


def _describe_changes_since_freeze(connection: Connection, version: Version) -> list[str]:
    if not (previous_id := find_previous_frozen_version(connection, version.study, version.id)):
        return []
    previous = versions.load_version(connection, previous_id)
    lines = [
        f"  {change}"
        for change in changes.describe_version_changes(connection, previous, version)[:_MAX_LISTED_CHANGES]
    ]
    return [f"Since the last freeze (v{previous.number}):", *lines] if lines else []
