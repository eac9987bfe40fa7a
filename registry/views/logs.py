"""Reading of what a job's attempts printed.

What an unfinished attempt printed after it read held-out data is hidden, unless the caller asks to reveal it.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from rich.text import Text
from sqlalchemy import Connection

from registry.db.attempts.events import (
    AttemptState,
    JobSummary,
    find_job_summary,
    find_start_event,
    get_attempt_state,
    list_attempt_states,
)
from registry.db.attempts.leases import list_live_output
from registry.db.attempts.looks import Look, list_job_looks, record_looks
from registry.errors import CheckError, InputError
from registry.handle import Registry
from registry.model.output import LogChunk, join_log_chunks
from registry.model.states import FINISHED_STATUSES, LookKind, Status
from registry.seal import rollback_recovery
from registry.store import attempt_logs

POLL_INTERVAL_SECONDS = 0.25
_MAX_PARTIAL_LINE_LENGTH = 1_000_000  # characters buffered until a newline arrives


@dataclass(frozen=True)
class AttemptLog:
    """The text that one attempt printed, and the reason why it stopped.

    Attributes:
        is_withheld: Whether text that was printed after reading held-out data has been omitted. Revealing
            that text records a look.
        is_new_look: Whether reading this log revealed such text and so recorded a new look.
    """

    attempt: AttemptState
    output: str
    reason: str | None
    is_withheld: bool
    is_new_look: bool

    @property
    def plain_output(self) -> str:
        """The output without terminal control sequences or trailing newlines."""
        return strip_terminal_codes(self.output.rstrip("\n"))


@dataclass(frozen=True)
class JobPending:
    """An event for `sealbook logs --follow`: the job is waiting for an attempt to start."""

    job: JobSummary


@dataclass(frozen=True)
class AttemptStarted:
    """An event for `sealbook logs --follow`: an attempt of the job has started."""

    job: JobSummary
    attempt: AttemptState


@dataclass(frozen=True)
class OutputPrinted:
    """An event for `sealbook logs --follow`: an attempt has printed new text."""

    lines: str  # complete lines without control sequences or the final newline
    partial_line: str  # the incomplete last line, which is sent again when it is complete
    has_lines: bool


@dataclass(frozen=True)
class AttemptEnded:
    """An event for `sealbook logs --follow`: an attempt has ended.

    Attributes:
        is_withheld: Whether the text that the attempt printed after reading held-out data was omitted.
    """

    attempt: AttemptState
    is_withheld: bool


LogEvent = JobPending | AttemptStarted | OutputPrinted | AttemptEnded


@dataclass(frozen=True)
class _LogSource:
    """The two locations of an attempt's printed output: a stored log file, and chunks in the database.

    The chunks (`live_chunks`) are written while the attempt runs.
    """

    attempt: AttemptState
    log_name: str
    uncommitted: list[AttemptState]  # among the attempts that shared its process and output
    live_chunks: list[LogChunk]

    @property
    def is_running(self) -> bool:
        return any(member.status is Status.RUNNING for member in self.uncommitted)

    def must_withhold_output(self, log: attempt_logs.StoredLog) -> bool:
        return bool(self.uncommitted and (log.hidden or log.hidden_reason))


def strip_terminal_codes(output: str) -> str:
    """Remove ANSI codes from `output`, and keep only the text after the last carriage return of each line."""
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in output.split("\n"))
    return "\n".join(line if line.isprintable() else Text.from_ansi(line).plain for line in lines)


def require_job_summary(connection: Connection, job_id: int) -> JobSummary:
    """Return the summary of job `job_id`, which must exist.

    Raises:
        InputError: There is no such job.
    """
    if (job := find_job_summary(connection, job_id)) is None:
        raise InputError(
            f"There is no job {job_id} here. `sealbook status STUDY` shows the IDs of running and failed "
            "jobs, and the view `jobs` has them all."
        )
    return job


def read_job_logs(registry: Registry, job_id: int, *, reveal: bool = False) -> list[AttemptLog]:
    """Return the log of each attempt of job `job_id`, oldest first. A running attempt has its output so far.

    What an unfinished attempt printed after it read held-out data is included only with `reveal`. Revealing
    it is a look, which is recorded in the ledger before this function returns. Without `reveal`, nothing is
    written to the registry.
    """

    def load_sources(connection: Connection) -> list[_LogSource]:
        require_job_summary(connection, job_id)
        return [
            _load_log_source(connection, registry.id, attempt)
            for attempt in list_attempt_states(connection, [job_id])
        ]

    return [
        _read_attempt_log(registry, source, reveal) for source in registry.db.read_with_retry(load_sources)
    ]


def follow_job_logs(registry: Registry, job_id: int) -> Iterator[LogEvent]:
    """Poll job `job_id` until it finishes or fails, and yield events as its attempts start, print and end.

    Nothing is written to the registry.
    """
    job = registry.db.read_with_retry(lambda connection: require_job_summary(connection, job_id))
    followed: list[AttemptState] = []
    is_waiting = False
    while True:
        attempts = registry.db.read_with_retry(lambda connection: list_attempt_states(connection, [job_id]))
        if new_attempts := attempts[len(followed) :]:
            yield AttemptStarted(job, new_attempts[0])
            yield from _follow_attempt(registry, new_attempts[0].attempt_id)
            followed, is_waiting = [*followed, new_attempts[0]], False
        elif attempts and attempts[-1].status in (*FINISHED_STATUSES, Status.FAILED):
            return
        else:
            if not is_waiting:
                yield JobPending(job)
            is_waiting = True
            time.sleep(POLL_INTERVAL_SECONDS)


def _follow_attempt(registry: Registry, attempt_id: int) -> Iterator[OutputPrinted | AttemptEnded]:
    position, partial_line = 0, ""

    def load_source(connection: Connection) -> _LogSource:
        return _load_log_source(connection, registry.id, get_attempt_state(connection, attempt_id), position)

    while (source := registry.db.read_with_retry(load_source)).is_running:
        if (new_output := join_log_chunks(position, source.live_chunks)).text:
            lines, newline, partial_line = (partial_line + new_output.text).rpartition("\n")
            position, partial_line = new_output.end, partial_line[-_MAX_PARTIAL_LINE_LENGTH:]
            yield OutputPrinted(
                strip_terminal_codes(lines), strip_terminal_codes(partial_line), bool(newline)
            )
        time.sleep(POLL_INTERVAL_SECONDS)
    log = attempt_logs.read_log(registry.store, source.log_name)
    is_withheld = log is not None and source.must_withhold_output(log)
    chunks = source.live_chunks if log is None else log.to_chunks(with_hidden=not is_withheld)
    if remaining_text := partial_line + join_log_chunks(position, chunks).text:
        yield OutputPrinted(strip_terminal_codes(remaining_text.removesuffix("\n")), "", has_lines=True)
    yield AttemptEnded(source.attempt, is_withheld)


def _load_log_source(
    connection: Connection, registry_id: str, attempt: AttemptState, position: int = 0
) -> _LogSource:
    if (start := find_start_event(connection, attempt.attempt_id)) is None:
        raise CheckError(f"attempt {attempt.attempt_id} has no start. `sealbook audit` lists all the damage.")
    first_attempt_id = min(start.attempts.values())
    group = (
        state
        for state in list_attempt_states(connection, start.attempts)
        if state.attempt_id == start.attempts[state.job_id]
    )
    return _LogSource(
        attempt,
        attempt_logs.build_log_name(registry_id, first_attempt_id, start.sha256),
        [member for member in group if member.status not in FINISHED_STATUSES],
        list_live_output(connection, first_attempt_id, position),
    )


def _read_attempt_log(registry: Registry, source: _LogSource, reveal: bool) -> AttemptLog:
    log = attempt_logs.read_log(registry.store, source.log_name) or attempt_logs.StoredLog(
        join_log_chunks(0, source.live_chunks).text, "", ""
    )
    is_hidden = source.must_withhold_output(log)
    if is_hidden and not reveal:
        return AttemptLog(
            source.attempt, log.shown, source.attempt.reason, is_withheld=True, is_new_look=False
        )
    is_new = is_hidden and registry.db.write_with_retry(
        lambda connection: _record_looks_for_revealed_log(connection, source)
    )
    if is_hidden:
        rollback_recovery.try_write_opening_markers(registry)
    reason = source.attempt.reason
    if source.attempt.status not in FINISHED_STATUSES:
        reason = log.hidden_reason or reason
    return AttemptLog(source.attempt, log.shown + log.hidden, reason, is_withheld=False, is_new_look=is_new)


def _record_looks_for_revealed_log(connection: Connection, source: _LogSource) -> bool:
    """Record looks in the ledger, because the user revealed text printed after held-out data was read.

    Several attempts can share one log. One look is recorded for each unfinished attempt that shares the log,
    unless that attempt's text was revealed before.

    Args:
        source: The log that contains the text.

    Returns:
        Whether any look was recorded.
    """
    earlier_looks = list_job_looks(connection, [member.job_id for member in source.uncommitted])
    revealed = {look.attempt_id for look in earlier_looks if look.kind is LookKind.REVEAL}
    looks = [
        Look(member.attempt_id, member.job_id, LookKind.REVEAL)
        for member in source.uncommitted
        if member.attempt_id not in revealed
    ]
    if looks:
        subject = f"{source.attempt.stage}, attempt {source.attempt.attempt_id}: its output was revealed"
        record_looks(connection, subject, looks)
    return bool(looks)
