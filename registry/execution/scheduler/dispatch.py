"""Submitting jobs to a worker pool once the jobs that they depend on have finished.

Several processes may schedule the same study's jobs at the same time.
"""

import heapq
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Protocol

from registry.attempts import head_markers, lifecycle
from registry.db.attempts.leases import list_leases
from registry.errors import RefusedError
from registry.execution.scheduler import timeout_estimate
from registry.execution.scheduler.pool import Pool
from registry.handle import Registry
from registry.model.job_graph import JobSpec
from registry.model.order import WorkOrder, WorkOrderResult
from registry.model.states import JobState, Status
from registry.seal.unsealing import OpeningObserver

POLL_SECONDS = 0.5
# The interval for publishing the ledger head to the store. A job that stores files publishes it itself.
HEAD_PUBLISH_SECONDS = 2.0


class RunObserver(OpeningObserver, Protocol):
    """The user interface that receives a run's messages, progress and failures."""

    def report_progress(self, stage: str, finished: float, total: int) -> None:
        """Report that `finished` of the `total` jobs of `stage` are done.

        `finished` can be fractional, because each running job adds its progress from 0 to 1.
        """

    def report_failure(self, label: str, state: JobState) -> None:
        """Report that the job named `label` ended in `state`, such as failed, diverged or interrupted."""


@dataclass
class DispatchSummary:
    """The counts of one run's jobs by outcome, and the `RefusedError` that stopped the run, if any."""

    ran_count: int = 0
    already_finished_count: int = 0
    blocked_count: int = 0  # jobs with an input that did not finish
    unsuccessful: list[JobState] = field(default_factory=list)
    refusal: RefusedError | None = None

    @property
    def exit_code(self) -> int:
        """The run's exit code, which is 0 if no job was unsuccessful and the run was not refused.

        Otherwise it is the highest exit code of the unsuccessful jobs. If a `RefusedError` stopped the run,
        it is at least 3.
        """
        return max([3 if self.refusal else 0, *(state.exit_code or 1 for state in self.unsuccessful)])


def group_jobs(jobs: Sequence[JobSpec], group_sizes: Mapping[str, int | None]) -> list[list[JobSpec]]:
    """Split `jobs` into groups, each of which runs in one process with one budget reservation.

    All jobs in a group belong to the same stage.

    Args:
        group_sizes: The maximum number of jobs in a group, by stage name. It comes from the stage's
            `together` setting, and None means 1.
    """
    by_stage = defaultdict(list)
    for job in jobs:
        by_stage[job.stage].append(job)
    sizes = {stage: group_sizes[stage] or 1 for stage in by_stage}
    return [
        stage_jobs[i : i + sizes[stage]]
        for stage, stage_jobs in by_stage.items()
        for i in range(0, len(stage_jobs), sizes[stage])
    ]


class Dispatcher:
    """A scheduler that submits jobs to a worker pool in dependency order.

    If another process is already running a job, the scheduler polls the database until that job ends.

    Args:
        summary: The counts that are updated as jobs end.
        ids_by_key: Each job's database ID, by job key.
        make_order: A function that builds the work order, which the pool executes, for a group of jobs.
    """

    def __init__(
        self,
        registry: Registry,
        pool: Pool,
        observer: RunObserver,
        summary: DispatchSummary,
        ids_by_key: Mapping[str, int],
        make_order: Callable[[Sequence[JobSpec]], WorkOrder],
    ) -> None:
        self._registry, self._pool, self._observer, self._summary = registry, pool, observer, summary
        self._ids_by_key, self._make_order = ids_by_key, make_order
        self._jobs: dict[int, JobSpec] = {}
        self._unusable_keys: set[str] = set()
        self._waiters: dict[str, list[tuple[list[JobSpec], set[str]]]] = defaultdict(list)
        self._ready: list[tuple[int, list[JobSpec]]] = []
        self._pending_order: tuple[list[JobSpec], WorkOrder] | None = None  # cached while the pool is full
        self._in_flight: dict[Future[WorkOrderResult], WorkOrder] = {}
        # Jobs that another process has leased, or that wait for a device which another process holds.
        self._external_job_ids: set[int] = set()
        self._rank: dict[str, int] = {}
        self._totals: dict[str, int] = defaultdict(int)
        self._finished_counts: dict[str, int] = defaultdict(int)
        self._reported_reasons: set[tuple[str, str | None]] = set()
        self._estimators: dict[Future[WorkOrderResult], timeout_estimate.DurationEstimator] = {}
        self._slow_stages: set[str] = set()  # the stages that have been warned about

    def run_jobs(
        self, jobs: Sequence[JobSpec], group_sizes: Mapping[str, int | None], retry_until: int
    ) -> None:
        """Run `jobs` in dependency order, and return when each has either ended or is blocked.

        A job is blocked if a job that it depends on ended without success. Each dependency must already be
        finished, or be among `jobs`.

        Args:
            group_sizes: The maximum number of jobs that share one process, by stage name. None means 1.
            retry_until: The ID of a ledger event. Jobs that failed at or before that event are run again.
                Pass 0 to retry no job.
        """
        self._jobs = {self._ids_by_key[job.key]: job for job in jobs}
        self._rank = {job.key: rank for rank, job in enumerate(jobs)}
        states = self._registry.db.read_with_retry(
            lambda connection: lifecycle.get_job_states(connection, self._jobs, retry_until)
        )
        pending_jobs = [job for job_id, job in self._jobs.items() if states[job_id].is_active]
        for job in jobs:
            self._totals[job.stage] += 1
        for job_id, state in states.items():
            if not state.is_active:
                self._handle_job_end(job_id, state, ran=False)
        unfinished = {job.key for job in pending_jobs}
        for group in group_jobs(pending_jobs, group_sizes):
            awaited = {key for job in group for keys in job.inputs.values() for key in keys} & unfinished
            for key in awaited:
                self._waiters[key].append((group, awaited))
            if not awaited:
                self._enqueue_group(group)

        polled_at = published_at = time.monotonic()
        published_head = None
        while self._in_flight or (not self._summary.refusal and (self._ready or self._external_job_ids)):
            self._submit_ready_groups()
            if not self._in_flight:
                time.sleep(POLL_SECONDS)
            for future in wait(self._in_flight, POLL_SECONDS, FIRST_COMPLETED).done:
                self._handle_result(future)
            if time.monotonic() - polled_at >= POLL_SECONDS:
                self._registry.db.run_with_reconnect(lambda: self._poll_database(group_sizes, retry_until))
                polled_at = time.monotonic()
            if time.monotonic() - published_at >= HEAD_PUBLISH_SECONDS:
                published_head = head_markers.publish_head(self._registry, last_published=published_head)
                published_at = time.monotonic()

    def _submit_ready_groups(self) -> None:
        while self._ready and not self._summary.refusal:
            group = self._ready[0][1]
            if self._pending_order is None or self._pending_order[0] is not group:
                self._pending_order = (group, self._make_order(group))
            order = self._pending_order[1]
            if (future := self._pool.submit(order)) is None:
                return
            heapq.heappop(self._ready)
            self._in_flight[future] = order
            self._observer.report_progress(
                order.stage, self._finished_counts[order.stage], self._totals[order.stage]
            )

    def _handle_result(self, future: "Future[WorkOrderResult]") -> None:
        del self._in_flight[future]
        self._estimators.pop(future, None)
        try:
            result = future.result()
        except RefusedError as refusal:
            self._summary.refusal = self._summary.refusal or refusal
            return
        for job_id, state in result.states.items():
            if state.is_active:
                self._external_job_ids.add(job_id)
            else:
                self._handle_job_end(job_id, state, ran=job_id in result.attempted_job_ids)

    def _poll_database(self, group_sizes: Mapping[str, int | None], retry_until: int) -> None:
        if self._external_job_ids:
            with self._registry.db.write() as connection:
                lifecycle.record_lost_attempts(connection, self._external_job_ids)
                states = lifecycle.get_job_states(connection, sorted(self._external_job_ids), retry_until)
            self._external_job_ids = {
                job_id for job_id, state in states.items() if state.status is Status.RUNNING
            }
            for group in group_jobs(
                [self._jobs[job_id] for job_id, state in states.items() if state.status is Status.PENDING],
                group_sizes,
            ):
                self._enqueue_group(group)
            for job_id, state in states.items():
                if not state.is_active:
                    self._handle_job_end(job_id, state, ran=False)

        with self._registry.db.connection() as connection:
            leases = list_leases(connection)
        running = {lease.job_id: lease.progress or 0.0 for lease in leases if lease.job_id in self._jobs}
        partial_progress: dict[str, float] = defaultdict(float)
        for job_id, progress in running.items():
            partial_progress[self._jobs[job_id].stage] += min(progress, 0.99)
        for stage, share in partial_progress.items():
            self._observer.report_progress(stage, self._finished_counts[stage] + share, self._totals[stage])
        self._warn_about_timeouts(running)

    def _warn_about_timeouts(self, progress_by_job: Mapping[int, float]) -> None:
        now = time.monotonic()
        for future, order in self._in_flight.items():
            # A group's progress is the maximum over its jobs, since a diverged job stops reporting.
            progress = max(
                (progress_by_job[job_id] for job_id in order.job_ids if job_id in progress_by_job),
                default=None,
            )
            if progress is None or order.timeout is None or order.stage in self._slow_stages:
                continue
            estimator = self._estimators.setdefault(
                future, timeout_estimate.DurationEstimator(order.timeout, now)
            )
            if estimated_seconds := estimator.predict_overrun(now, progress):
                self._slow_stages.add(order.stage)
                opened = self._jobs[order.job_ids[0]].sealed
                self._observer.show_note(
                    timeout_estimate.format_timeout_warning(
                        order.stage, order.timeout, estimated_seconds, opened=opened
                    )
                )

    def _handle_job_end(self, job_id: int, state: JobState, *, ran: bool) -> None:
        job = self._jobs[job_id]
        if state.is_finished:
            self._summary.ran_count += ran
            self._summary.already_finished_count += not ran
            self._finished_counts[job.stage] += 1
            if ran:
                self._observer.report_progress(
                    job.stage, self._finished_counts[job.stage], self._totals[job.stage]
                )
        else:
            self._summary.unsuccessful.append(state)
            self._unusable_keys.add(job.key)
        if state.status is not Status.DONE and (ran or not state.is_finished):
            # One bug usually fails all of a stage's jobs, so each distinct reason is shown only once.
            repeated = (job.stage, state.reason) in self._reported_reasons
            self._reported_reasons.add((job.stage, state.reason))
            label = job.label if ran else f"{job.label}, in another run"
            self._observer.report_failure(label, JobState(state.status) if repeated else state)
        self._notify_waiters(job.key)

    def _notify_waiters(self, key: str) -> None:
        for group, awaited in self._waiters.pop(key, ()):
            awaited.discard(key)
            if not awaited:
                self._enqueue_group(group)

    def _enqueue_group(self, group: list[JobSpec]) -> None:
        blocked = [
            job
            for job in group
            if any(not self._unusable_keys.isdisjoint(keys) for keys in job.inputs.values())
        ]
        self._unusable_keys.update(job.key for job in blocked)
        self._summary.blocked_count += len(blocked)
        if runnable := [job for job in group if job.key not in self._unusable_keys]:
            heapq.heappush(self._ready, (self._rank[runnable[0].key], runnable))
        for job in blocked:
            self._notify_waiters(job.key)
