"""The status of running and finished jobs, by stage, device and attempt."""

from collections import defaultdict
from dataclasses import dataclass, replace

from sqlalchemy import Connection

from registry.attempts.lifecycle import get_loss_reason
from registry.db.attempts.budgets import Spend, list_budget_spend
from registry.db.attempts.leases import list_leases
from registry.db.outputs.metrics import LivePoint, list_latest_live_points
from registry.db.reporting import activity
from registry.db.reporting.activity import DeviceCounts, FailedJob, StageCounts, StudyAttempt
from registry.db.studies.versions import list_study_rows
from registry.handle import Registry
from registry.model.states import Status

MAX_FAILED_JOBS = 10
MAX_LOST_ATTEMPTS = 5


@dataclass(frozen=True)
class DeviceStatus(DeviceCounts):
    """The numbers of attempts on one device that have finished, are running, or lost their lease."""

    running: int


@dataclass(frozen=True)
class StatusOverview:
    """The data of `sealbook status`: job counts, running and lost attempts, failed jobs and spend."""

    phases: dict[str, str]  # by study
    stages: list[StageCounts]
    devices: list[DeviceStatus]
    running: list[StudyAttempt]
    latest: dict[int, list[LivePoint]]  # by attempt
    lost: list[StudyAttempt]
    failed: list[FailedJob]
    spend: list[Spend]


def list_stage_counts(registry: Registry, study: str | None) -> list[StageCounts]:
    """Return the number of jobs with each status, for each stage of the study version `study`.

    If `study` is None, the current version of every study is included.
    """
    with registry.db.read() as connection:
        return _count_stage_jobs(connection, study)


def load_status_overview(registry: Registry, study: str | None) -> StatusOverview:
    """Return the status of the version `study`, or of every study's current version if it is None."""
    with registry.db.read() as connection:
        stages = _count_stage_jobs(connection, study)
        running, newly_lost = _partition_leased_attempts(connection, {stage.study for stage in stages})
        latest = defaultdict(list)
        for point in list_latest_live_points(connection) if running else ():
            latest[point.attempt_id].append(point)
        any_failed = any(stage.failed for stage in stages)
        return StatusOverview(
            phases={
                row.study: row.phase if row.has_held_out_data else f"{row.phase}, no held-out data"
                for row in list_study_rows(connection)
            },
            stages=stages,
            devices=[
                _build_device_status(row, running, newly_lost)
                for row in activity.count_attempts_by_device(connection, study)
            ],
            running=running,
            latest=latest,
            lost=newly_lost + activity.list_lost_attempts(connection, study, MAX_LOST_ATTEMPTS),
            failed=activity.list_failed_jobs(connection, study, MAX_FAILED_JOBS) if any_failed else [],
            spend=list_budget_spend(connection, study, all_versions=False),
        )


def _count_stage_jobs(connection: Connection, study: str | None) -> list[StageCounts]:
    counts = activity.count_jobs_by_stage(connection, study)
    return [replace(row, stage=f"{row.stage} (rehearsal)") if row.rehearsal else row for row in counts]


def _partition_leased_attempts(
    connection: Connection, studies: set[str]
) -> tuple[list[StudyAttempt], list[StudyAttempt]]:
    """Return the attempts of `studies` that hold a lease, as two lists: the running ones and the lost ones.

    A lost attempt is one whose lease is no longer valid, although the ledger has not yet recorded its end.
    """
    reasons = {lease.attempt_id: get_loss_reason(lease) for lease in list_leases(connection)}
    attempts = [attempt for attempt in activity.list_leased_attempts(connection) if attempt.study in studies]
    lost = [
        replace(a, status=Status.LOST, reason=reason) for a in attempts if (reason := reasons[a.attempt_id])
    ]
    return [attempt for attempt in attempts if not reasons[attempt.attempt_id]], lost


def _build_device_status(
    counts: DeviceCounts, running: list[StudyAttempt], lost: list[StudyAttempt]
) -> DeviceStatus:
    def count_attempts_on_device(attempts: list[StudyAttempt]) -> int:
        return sum((attempt.host, attempt.device) == (counts.host, counts.device) for attempt in attempts)

    return DeviceStatus(
        counts.host,
        counts.device,
        counts.hardware,
        counts.finished,
        counts.lost + count_attempts_on_device(lost),
        count_attempts_on_device(running),
    )
