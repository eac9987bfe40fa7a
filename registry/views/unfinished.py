"""The jobs of a version that have failed or have not run yet."""

import re
from collections import Counter
from dataclasses import dataclass, field

from sqlalchemy import Connection

from registry.db.reporting.unfinished import UnfinishedJob, list_unfinished_jobs
from registry.db.seal.openings import get_unauthorized_job_keys
from registry.display import format_labels
from registry.model.states import Status
from registry.model.version import VersionName

_EXCEPTION_TYPE_PATTERN = re.compile(
    r"Traceback \(most recent call last\):\n(?:  .*\n)+([A-Za-z_][\w.]*)(?::|$)", re.M
)


@dataclass(frozen=True)
class JobFailure:
    """A failed job. Its error message is omitted, because it could quote held-out data or local paths."""

    job_id: int
    stage: str
    params: str  # as `key=value` words
    kind: str  # "held-out", "development" or "rehearsal"
    exception_type: str | None  # None if no exception was raised


@dataclass(frozen=True)
class UnfinishedJobs:
    """A version's failed jobs, and the number of jobs in each stage that have yet to run."""

    failures: list[JobFailure] = field(default_factory=list)  # those of held-out jobs first
    to_run: dict[str, int] = field(default_factory=dict)  # by stage: pending or running, and free to run
    to_open: dict[str, int] = field(default_factory=dict)  # by stage: waiting for an opening


def load_unfinished_jobs(connection: Connection, study: VersionName) -> UnfinishedJobs:
    """Return the failed jobs of the study version `study`, and the numbers of its other unfinished jobs.

    The other unfinished jobs are counted by stage, in two categories: held-out jobs that are waiting for an
    opening, and jobs that are already allowed to run. Rehearsal jobs are not counted.
    """
    jobs = list_unfinished_jobs(connection, study.study)
    uncleared = get_unauthorized_job_keys(connection, study.version_id)
    failed = sorted((job for job in jobs if job.status is Status.FAILED), key=lambda job: not job.held_out)
    waiting = [job for job in jobs if job.status is not Status.FAILED and not job.rehearsal]
    return UnfinishedJobs(
        [_build_job_failure(job) for job in failed],
        Counter(job.stage for job in waiting if job.job_key not in uncleared),
        Counter(job.stage for job in waiting if job.job_key in uncleared),
    )


def _build_job_failure(job: UnfinishedJob) -> JobFailure:
    kind = "rehearsal" if job.rehearsal else "held-out" if job.held_out else "development"
    exception_types = _EXCEPTION_TYPE_PATTERN.findall(job.reason or "")
    params = " ".join(format_labels(job.params))
    return JobFailure(job.job_id, job.stage, params, kind, exception_types[-1] if exception_types else None)
