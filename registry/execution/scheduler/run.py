"""Running a study's steps in order: register, run development jobs, freeze, open, run held-out jobs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from sqlalchemy import Connection

from registry import limits
from registry.attempts import head_markers, lifecycle
from registry.attempts.staleness import StalenessChecker
from registry.claims import verdicts
from registry.db import ledger
from registry.db.engine.location import DatabaseLocation
from registry.db.engine.retry import RECONNECT_SECONDS
from registry.db.seal.openings import get_freeze_hash
from registry.db.studies.jobs import get_version_job_ids
from registry.db.studies.sources import get_source_file_hashes
from registry.errors import CheckError, InputError, RefusedError
from registry.execution.devices import selection
from registry.execution.scheduler import plan
from registry.execution.scheduler.dispatch import Dispatcher, DispatchSummary, RunObserver
from registry.execution.scheduler.meter import Meter, poll_meter
from registry.execution.scheduler.opening_request import build_opening_request
from registry.execution.scheduler.plan import RunPlan, RunScope
from registry.execution.scheduler.pool import Pool
from registry.execution.scheduler.work_orders import WorkOrderBuilder
from registry.execution.worker import finalize
from registry.handle import Registry
from registry.model.job_graph import JobSpec
from registry.model.money import LOCAL_BUDGET
from registry.model.version import Version
from registry.registration import changes, installation, register
from registry.registration.draft import Draft, StudyOptions, prepare_draft
from registry.seal import caveat_warnings, freeze, rollback_recovery, unsealing
from registry.source import capture
from registry.splits import restore
from registry.studies import projects

# Before the server has answered once, a restart is indistinguishable from a wrong address, so the timeout is
# short.
FIRST_CONTACT_SECONDS = 4

PoolSelector = Callable[[bool, RunObserver], Callable[[Registry], Pool]]
"""A function that takes whether the jobs use PyTorch, checks the devices, and returns a pool factory."""


@dataclass(frozen=True)
class RunRequest:
    """The validated options of one run of a study."""

    options: StudyOptions
    scope: RunScope
    select_pool: PoolSelector
    amendment: str | None = None
    meter: Meter | None = None
    threads: int | None = None  # the thread count of every job, overriding the default


@dataclass(frozen=True)
class RunOutcome:
    """The result of a run: the open registry, the study version that ran, and the counts of jobs by outcome.

    Attributes:
        awaits_opening: Whether the version is frozen and its held-out jobs still need `--open`.
    """

    registry: Registry
    version: Version
    summary: DispatchSummary
    awaits_opening: bool


def execute_run(
    location: DatabaseLocation, request: RunRequest, observer: RunObserver, resources: ExitStack
) -> RunOutcome:
    """Register the study in `request`, run its unfinished jobs, and return the outcome.

    The request is validated as far as possible before anything is written. The registry at `location` is
    created if it does not exist.

    Args:
        observer: The user interface that receives messages and progress.
        resources: The stack on which the database's `close` is registered. The database therefore stays open
            for the caller, even if this function raises.

    Raises:
        RefusedError: The study differs from the requested freeze, or needs an amendment.
        InputError: The study's protocol or an option is invalid.
    """
    lifecycle.get_lease_seconds()
    amendment = limits.validate_text("--amend", request.amendment or "").strip() or None
    existing = Registry.find(location, connect_timeout=FIRST_CONTACT_SECONDS)
    if existing:
        resources.callback(existing.db.close)
        _ = existing.store  # refuses a store that belongs to another registry
        finalize.recover_orphaned_attempts(existing)

    def plan_study() -> tuple[Draft, RunPlan]:
        draft = prepare_draft(location, existing, request.options)
        run_plan = plan.build_run_plan(existing, draft, request.scope)
        plan.require_matching_freeze(existing, draft, request.scope, run_plan)
        return draft, run_plan

    draft, run_plan = existing.db.run_with_reconnect(plan_study) if existing else plan_study()
    if run_plan.conflict and not amendment:
        raise RefusedError(run_plan.conflict)
    if request.meter and draft.settings.budget in (None, LOCAL_BUDGET.name):
        raise InputError("--meter-command needs --budget NAME, the budget whose meter it reads.")
    for note in (*draft.notes, *run_plan.warnings):
        observer.show_note(note)
    if run_plan.needs_amendment and not amendment:
        pending_stages = ", ".join(
            f"{stage.stage} ({stage.to_do})" for stage in run_plan.stages if stage.to_do
        )
        observer.show_note(f"Jobs that would run: {pending_stages or 'none'}.")

    location.require_local_disk()
    imported_modules = _list_imported_modules(existing, draft, run_plan)
    create_pool = request.select_pool(selection.needs_torch(imported_modules), observer)
    registry = existing or Registry.open_or_create(location, connect_timeout=RECONNECT_SECONDS)
    if not existing:
        resources.callback(registry.db.close)
        inherited_notes = rollback_recovery.recover_openings(registry)
        history_note = (
            "Its store remembers another's openings."
            if inherited_notes
            else "It knows of no earlier opening."
        )
        observer.show_note("\n".join([f"Created a registry at {location}. {history_note}", *inherited_notes]))
    with ExitStack() as stack:
        stack.callback(head_markers.publish_head_and_release_pins, registry)
        version = registry.db.run_with_reconnect(lambda: register.register_draft(registry, draft, amendment))
        registry.db.write_with_retry(
            lambda connection: installation.record_installation(connection, draft, version.id)
        )
        rollback_recovery.try_write_opening_markers(registry)
        observer.show_note(_format_run_heading(draft, version, run_plan))
        if restored := restore.restore_omitted_splits(registry, draft.splits.values()):
            observer.show_note(f"Restored the splits that the archive left out: {', '.join(restored)}")
        head_markers.publish_head_and_release_pins(registry)
        if warning := registry.db.read_with_retry(
            lambda connection: caveat_warnings.format_opening_warning(registry, connection, version)
        ):
            observer.show_note(warning)
        if request.meter and draft.settings.budget:
            stack.enter_context(
                poll_meter(registry, draft.settings.budget, request.meter, observer.show_note)
            )
        pool = stack.enter_context(closing(create_pool(registry)))
        return _StudyRun(registry, draft, version, request, pool, observer).execute(run_plan)


class _StudyRun:
    """The steps of a run that follow the study's registration: jobs, freeze, opening and verdicts."""

    def __init__(
        self,
        registry: Registry,
        draft: Draft,
        version: Version,
        request: RunRequest,
        pool: Pool,
        observer: RunObserver,
    ) -> None:
        self._registry, self._draft, self._version, self._scope = registry, draft, version, request.scope
        self._pool, self._observer, self._summary = pool, observer, DispatchSummary()
        self._project, self._threads = projects.add_registry_files(draft.project, registry), request.threads
        registry.db.read_with_retry(self._read_retry_and_freeze_state)

    def _read_retry_and_freeze_state(self, connection: Connection) -> None:
        self._retry_until = ledger.get_ledger_head(connection).id if self._scope.retry else 0
        self._was_frozen = get_freeze_hash(connection, self._version.id) is not None

    def execute(self, run_plan: RunPlan) -> RunOutcome:
        """Run the development jobs, freeze, run the held-out jobs if permitted, and record the verdicts."""
        self._dispatch_jobs(run_plan.development_jobs)
        manifest, awaits_opening = None, False
        try:
            manifest = self._freeze_version()
            if manifest and run_plan.exposed_jobs:
                awaits_opening = not self._registry.db.run_with_reconnect(self._authorize_held_out_jobs)
        except RefusedError as refusal:
            self._summary.refusal = refusal
        head_markers.publish_head(self._registry)
        if manifest and run_plan.exposed_jobs:
            if not awaits_opening and not self._summary.refusal:
                self._dispatch_jobs(run_plan.exposed_jobs)
        elif self._scope.open and self._scope.until and not run_plan.exposed_jobs:
            self._observer.show_note(f'Nothing was opened: "{self._scope.until}" comes before the opening.')
        try:
            self._registry.db.run_with_reconnect(
                lambda: verdicts.update_verdicts(self._registry, self._version.study)
            )
        except CheckError as error:  # a stored file is damaged, which the closing audit reports too
            self._observer.show_note(f"The claims were not computed: {error}")
        return RunOutcome(self._registry, self._version, self._summary, awaits_opening)

    def _freeze_version(self) -> str | None:
        """Freeze the study version and return the freeze's hash, or None if it cannot be frozen yet."""
        if not self._was_frozen and (edited := self._list_files_edited_during_run()):
            # Jobs that ran before and after the edit would have read different contents.
            message = (
                f"{self._version.study} was not frozen: while it ran, {'; '.join(edited[:8])}.\n"
                "Run it again to repeat the stale jobs. If the file does not matter, list it under `ignore`."
            )
            if self._scope.open or self._scope.stand_ins:
                raise RefusedError(message)
            self._observer.show_note(message)
            return None
        manifest = self._registry.db.run_with_reconnect(
            lambda: freeze.freeze_version(self._registry, self._version, self._project)
        )
        if manifest and not self._was_frozen:
            self._observer.show_note(f"Frozen: {manifest[:16]}")
        return manifest

    def _list_files_edited_during_run(self) -> list[str]:
        if self._draft.directory is None:  # this host lacks the project's files
            return []
        staleness, stages = StalenessChecker(self._registry, self._project), self._draft.protocol.stages
        job_changes = (staleness(stages[job.stage], job.key) for job in self._draft.jobs if not job.exposed)
        return changes.describe_changed_files(filter(None, job_changes))

    def _authorize_held_out_jobs(self) -> bool:
        """Return whether the jobs that read held-out data, or their rehearsal equivalents, may start.

        If the run is a rehearsal, this registers the rehearsal's jobs and returns True. Otherwise it first
        performs the opening, if the user requested one.
        """
        registry, version = self._registry, self._version
        if stand_ins := self._scope.stand_ins:
            jobs = [job for job in self._draft.expand_jobs_with_stand_ins(stand_ins) if job.exposed]
            register.register_rehearsal(registry, version, jobs, stand_ins)
            pairs = (f"{stand_in} stands in for {held_out}" for held_out, stand_in in stand_ins.items())
            self._observer.show_note(f"Rehearsing: {', '.join(pairs)}")
            return True
        request = None
        if self._scope.open:
            request = build_opening_request(registry, self._draft, version, just_frozen=not self._was_frozen)
        return unsealing.unseal_jobs(registry, version, self._project, request, self._observer)

    def _dispatch_jobs(self, jobs: Sequence[JobSpec]) -> None:
        registry, version, ran_before = self._registry, self._version, self._summary.ran_count
        ids_by_key = registry.db.read_with_retry(
            lambda connection: get_version_job_ids(connection, version.id)
        )
        orders = WorkOrderBuilder(
            registry, self._draft, version, self._project, ids_by_key, self._retry_until, self._threads
        )
        group_sizes = {stage.name: stage.together for stage in self._draft.protocol.stage}
        Dispatcher(registry, self._pool, self._observer, self._summary, ids_by_key, orders).run_jobs(
            jobs, group_sizes, self._retry_until
        )
        if self._summary.ran_count > ran_before and not jobs[0].sealed:
            job_ids, rehearsed = [ids_by_key[job.key] for job in jobs], bool(jobs[0].exposed)
            for warning in registry.db.read_with_retry(
                lambda connection: self._list_finished_job_warnings(connection, job_ids, rehearsed)
            ):
                self._observer.show_note(warning)

    def _list_finished_job_warnings(
        self, connection: Connection, job_ids: Sequence[int], rehearsed: bool
    ) -> list[str]:
        warnings = list(caveat_warnings.iter_read_warnings(connection, self._version.study, job_ids))
        if rehearsed:
            warnings += caveat_warnings.iter_rehearsal_warnings(
                connection, self._version, self._project, job_ids
            )
        return warnings


def _list_imported_modules(registry: Registry | None, draft: Draft, run_plan: RunPlan) -> set[str]:
    """Return the names of the modules that the stages with jobs left to run in `run_plan` import.

    The stages' source code is taken from the loaded study `draft`, or from the file store of `registry` if
    `draft` has no source files.
    """
    source_hashes = {draft.code[stage.stage].source_sha256 for stage in run_plan.stages if stage.to_do}
    files = {file for code in draft.sources if code.sha256 in source_hashes for file in code.files.items()}
    if registry and not draft.sources:  # the study runs from its stored source
        hashes = registry.db.read_with_retry(
            lambda connection: {
                file for code in source_hashes for file in get_source_file_hashes(connection, code).items()
            }
        )
        files = {(path, registry.store.get(digest)) for path, digest in hashes}
    return {module for path, content in files for module in capture.list_imported_modules(path, content)}


def _format_run_heading(draft: Draft, version: Version, run_plan: RunPlan) -> str:
    done, total = sum(stage.done for stage in run_plan.stages), sum(stage.jobs for stage in run_plan.stages)
    lines = [f"{version.label}: {done} of {total} jobs already done"]
    lines += [f"  changed: {change}" for change in run_plan.changes[:20]]
    lines += [f"  set: {key}={value}" for key, value in draft.settings.overrides.items()]
    if draft.is_new and draft.facts != "{}":
        lines.append(f"  data: {draft.facts:.300}")
    return "\n".join(lines)
