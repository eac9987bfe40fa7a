"""Running one job in this process, so that a debugger can attach. Its outputs are discarded."""

import tempfile
from contextlib import ExitStack
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from registry.db.engine.database import Database
from registry.db.engine.location import resolve_database_location
from registry.db.studies.jobs import get_job_ids_by_key
from registry.errors import InputError, RefusedError, suggest_name
from registry.execution.scheduler import plan
from registry.execution.scheduler.work_orders import WorkOrderBuilder
from registry.execution.worker.stage_runner import Assignment, WorkerResult, run_work_order
from registry.formats.hashing import to_canonical_json
from registry.handle import Registry
from registry.job.inputs import DEBUG_INPUTS_KEY
from registry.job.resuming import NO_ATTEMPT
from registry.model.job_graph import JobSpec
from registry.model.order import DeviceSlot
from registry.model.states import JobState, Status
from registry.model.version import Version
from registry.registration import register
from registry.registration.draft import Draft
from registry.store import scratch_redirect

_DEBUG_JOB_ID = 0  # no recorded job has this ID


def choose_debug_job(
    registry: Registry | None, draft: Draft, stage: str, stand_ins: dict[str, str]
) -> JobSpec:
    """Return the job of `stage` to run under a debugger.

    The candidates are the stage's jobs whose dependencies have finished. The result is the first candidate
    that has failed or, if none has failed, the first candidate.

    Args:
        registry: The registry with the jobs' current states, or None if none exists yet.
        draft: The loaded study.
        stand_ins: The development split to use in place of each held-out split, by held-out split name.

    Raises:
        InputError: `stage` is unknown, the study's files are not on this host, or every job of `stage` has an
            unfinished dependency.
        RefusedError: `stage` uses a held-out split, and `stand_ins` is empty.
    """
    if stage not in draft.protocol.stages:
        raise InputError(
            f'{draft.protocol.name} has no stage "{stage}". {suggest_name(stage, draft.protocol.stages)}'
        )
    if not draft.sources:
        raise InputError(
            f"The files of {draft.protocol.name} are not on this host, so it cannot be debugged here."
        )
    development, exposed_jobs = plan.select_jobs(draft, plan.RunScope(stand_ins=stand_ins, until=stage))
    jobs = [job for job in (*development, *exposed_jobs) if job.stage == stage]
    if jobs[0].sealed:
        raise RefusedError(
            f'stage "{stage}" uses the held-out split "{jobs[0].exposed[0]}", which debug never reads.\n'
            f"Give it a stand-in: --rehearse {jobs[0].exposed[0]}=OTHER."
        )
    states = (
        registry.db.read_with_retry(
            lambda connection: plan.get_states_by_key(connection, [*development, *exposed_jobs])
        )
        if registry
        else {}
    )
    if not (ready_jobs := [job for job in jobs if not _list_unfinished_input_stages(job, states)]):
        need = _list_unfinished_input_stages(jobs[0], states)[0]
        raise InputError(
            f'Stage "{stage}" needs "{need}", whose jobs have not finished with the study as it is now.\n'
            f"Run it first, with the same options and --until {need}."
        )
    return next(
        (job for job in ready_jobs if job.key in states and states[job.key].status is Status.FAILED),
        ready_jobs[0],
    )


def run_debug_job(
    registry: Registry | None, draft: Draft, job: JobSpec, device_slot: DeviceSlot
) -> WorkerResult:
    """Run `job` in this process, and return its result without committing it to the database.

    The files that the job stores go to a temporary directory, which is removed afterwards.

    Args:
        registry: The registry with the outputs of the jobs that `job` depends on, or None if none exists yet.
        draft: The loaded study to which `job` belongs.
        device_slot: The device and thread count to use.
    """
    with ExitStack() as stack:
        scratch_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sealbook-debug-")))
        registry, version = _open_debug_registry(registry, draft, job, scratch_directory)
        stack.callback(registry.db.close)
        ids = registry.db.read_with_retry(get_job_ids_by_key)
        inputs = {need: [ids[key] for key in keys] for need, keys in job.inputs.items()}
        order = WorkOrderBuilder(
            registry, draft, version, draft.project, {job.key: _DEBUG_JOB_ID}, 0, device_slot.threads
        )([job])
        order = replace(order, contexts=(to_canonical_json({**job.context, DEBUG_INPUTS_KEY: inputs}),))
        source = next(code for code in draft.sources if (code.function, code.sha256) == astuple(job.code))
        (attempt_directory := scratch_directory / "order").mkdir()
        return run_work_order(
            registry,
            Assignment(
                order, device_slot, {_DEBUG_JOB_ID: NO_ATTEMPT}, attempt_directory, source, frozenset()
            ),
            _InProcessHooks(),
        )


def _list_unfinished_input_stages(job: JobSpec, states: dict[str, JobState]) -> list[str]:
    return [
        need
        for need, keys in job.inputs.items()
        if not all(key in states and states[key].is_finished for key in keys)
    ]


def _open_debug_registry(
    registry: Registry | None, draft: Draft, job: JobSpec, scratch_directory: Path
) -> tuple[Registry, Version]:
    """Return the registry and the study version in which to debug `job` without changing stored files.

    Normally this opens `registry` again, with new files redirected to `scratch_directory`. If `job` depends
    on no other job, and the data splits of the loaded study `draft` are not registered, a temporary registry
    is created in `scratch_directory` instead.
    """
    stored = {name: split.sha256 for name, split in draft.previous.splits.items()} if draft.previous else None
    if (
        registry
        and draft.previous
        and (job.inputs or stored == {name: split.sha256 for name, split in draft.splits.items()})
    ):
        store = scratch_redirect.create_scratch_store(
            scratch_directory / "store", registry.store.url, registry.id
        )
        return Registry(Database(registry.db.location), store.url), draft.previous
    if job.inputs:
        raise InputError(
            f"{draft.protocol.name} has not been run under this name. Run it with --until first."
        )
    temporary_registry = Registry.open_or_create(
        resolve_database_location(scratch_directory / "registry.db"), str(scratch_directory / "store")
    )
    return temporary_registry, register.register_draft(
        temporary_registry, replace(draft, previous=None, check_staleness=None), None
    )


class _InProcessHooks:
    """Process lifecycle hooks that do nothing, for a job that runs in the debugging process."""

    def on_stage_imported(self, *_: Any) -> None:
        pass

    def run_exit_handlers(self, *, has_raised: bool) -> None:
        """Do nothing, since a debugged stage's `atexit` handlers run when this process exits.

        The handlers can still use the stage's `Job` object then, because debugging never closes it.
        """

    def run_finalizers(self) -> None:
        pass

    def on_stage_returned(self) -> None:
        pass
