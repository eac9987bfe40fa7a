"""The states of jobs, studies and results. Enum values are the strings in the database and its views."""

from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    """The status of a job or an attempt.

    INTERRUPTED and LOST (the lease expired) apply only to attempts. The job of such an attempt returns to
    PENDING.
    """

    PENDING = "pending"
    RUNNING = "running"
    DONE = "done"
    DIVERGED = "diverged"
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    LOST = "lost"


FINISHED_STATUSES = (Status.DONE, Status.DIVERGED)
ACTIVE_STATUSES = (Status.PENDING, Status.RUNNING)
JOB_STATUSES = (*ACTIVE_STATUSES, *FINISHED_STATUSES, Status.FAILED)


@dataclass(frozen=True)
class JobState:
    """The status of a job or an attempt, with the error message and CLI exit code if it failed."""

    status: Status
    reason: str | None = None
    exit_code: int = 0

    @property
    def is_finished(self) -> bool:
        """Whether the job has a final outcome: it is done, or its training diverged."""
        return self.status in FINISHED_STATUSES

    @property
    def is_active(self) -> bool:
        """Whether the status is pending or running."""
        return self.status in ACTIVE_STATUSES

    @property
    def is_resumable(self) -> bool:
        """Whether the attempt was interrupted by an external cause, so that its job can be resumed.

        This is False if the attempt stopped because of its own error or because of a spending limit.
        """
        return self.status is Status.INTERRUPTED and self.exit_code == 1


class VersionPhase(StrEnum):
    """The furthest step that a version of a study has reached."""

    REGISTERED = "registered"
    FROZEN = "frozen"
    OPENED = "opened"


class Standing(StrEnum):
    """The evidential status of a result, from `development` (no held-out data) to `confirmatory`."""

    DEVELOPMENT = "development"
    CONFIRMATORY = "confirmatory"
    PRESPECIFIED = "prespecified"
    EXPLORATORY = "exploratory"


class Verdict(StrEnum):
    """The outcome of testing a claim on held-out data."""

    SUPPORTED = "supported"
    OPPOSITE = "opposite"
    UNRESOLVED = "unresolved"
    INCOMPLETE = "incomplete"


class LookKind(StrEnum):
    """The way in which held-out information was disclosed by an attempt that did not finish."""

    REVEAL = "reveal"  # `logs --reveal` showed its output
    CHECK = "check"  # an assertion in the project's own code failed


class EventKind(StrEnum):
    """The kind of a ledger event."""

    CREATE = "create"
    REGISTER = "register"
    REHEARSE = "rehearse"
    RESERVE = "reserve"
    COMMIT = "commit"
    FAILURE = "failure"
    FREEZE = "freeze"
    OPEN = "open"
    LOOK = "look"
    ASSESS = "assess"
    VERDICT = "verdict"
    BUDGET = "budget"
    METER = "meter"
    NOTE = "note"
    RECALL = "recall"
    GIVE_UP = "give up"
