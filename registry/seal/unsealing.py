"""Opens a frozen study version, and prepares its held-out jobs to run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from registry.display import format_count
from registry.handle import Registry
from registry.model.caveats import format_truncated_list
from registry.model.money import format_micro_dollars
from registry.model.project import Project
from registry.model.study_state import StudyAction
from registry.model.version import Version
from registry.seal import caveat_warnings, checkpoints, opening
from registry.studies import transitions


class OpeningObserver(Protocol):
    """The user interface that shows an opening and lets the user cancel it."""

    def show_note(self, note: str, /) -> None:
        """Show the message `note` to the user."""

    def count_down(self) -> bool:
        """Give the user time to cancel an opening, and return whether any time was spent waiting."""


@dataclass(frozen=True)
class OpeningRequest:
    """A user's request to open a version's held-out splits.

    Attributes:
        cost: The worst-case cost of all held-out jobs, in micro-dollars by budget name.
        change_lines: The changes since the previous freeze, which are shown to the user before the opening.
        warnings: Further lines that are shown to the user before the opening, after all the others.
    """

    cost: Mapping[str, int]
    change_lines: Sequence[str]
    warnings: Sequence[str]


def unseal_jobs(
    registry: Registry,
    version: Version,
    project: Project,
    request: OpeningRequest | None,
    observer: OpeningObserver,
) -> bool:
    """Open the frozen `version` if necessary, and return whether its held-out jobs may start.

    This pins the checkpoints that the jobs need, announces and records the opening, and calls
    `prepare_held_out_jobs`. Only the last step runs if the version is already open, so the call is
    idempotent.

    Args:
        request: The user's request to open. If it is None, an unopened version stays unopened and the result
            is False.
        observer: Shows the opening to the user, who can cancel it.

    Raises:
        RefusedError: A check before the opening failed, or the database lacks an opening that the store has.
    """
    with registry.db.read() as connection:
        is_sealed = transitions.version_allows_action(connection, version, StudyAction.OPEN)
    if is_sealed:
        if request is None:
            return False
        _open_version(registry, version, project, request, observer)
    opening.prepare_held_out_jobs(registry, version.study)
    return True


def _open_version(
    registry: Registry, version: Version, project: Project, request: OpeningRequest, observer: OpeningObserver
) -> None:
    def announce_opening(preview: opening.OpeningPreview) -> bool:
        observer.show_note(_format_opening_announcement(version, preview, request))
        return observer.count_down()

    checkpoints.pin_input_checkpoints(registry, version)
    if splits := opening.open_held_out_splits(registry, version, project, request.cost, announce_opening):
        observer.show_note(f"Opened: {', '.join(splits)}")


def _format_opening_announcement(
    version: Version, preview: opening.OpeningPreview, request: OpeningRequest
) -> str:
    splits = " and ".join(f'"{name}" ({version.splits[name].n:,} examples)' for name in preview.splits)
    costs = "".join(
        f', up to {format_micro_dollars(cost)} of "{name}"' for name, cost in preview.cost.items() if cost
    )
    lines = [
        f"About to open {splits} for {version.label}. This cannot be undone.",
        f"Freeze {preview.manifest[:16]}: {format_count(preview.job_count, 'held-out job')}{costs}.",
        *request.change_lines,
    ]
    if preview.changed_files:
        file_names = format_truncated_list(preview.changed_files)
        lines.append(f"Files that changed or appeared since the freeze: {file_names}.")
    return "\n  ".join(
        [
            *lines,
            *caveat_warnings.describe_expected_caveats(preview.caveats, version.study),
            *request.warnings,
        ]
    )
