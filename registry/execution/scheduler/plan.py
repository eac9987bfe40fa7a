"""Planning a run: which jobs it would execute, and their worst-case cost. Nothing is written."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from sqlalchemy import Connection

from registry.attempts import budgets, lifecycle
from registry.claims import lint
from registry.db.seal.openings import get_freeze_hash
from registry.db.studies.jobs import get_job_ids_by_key
from registry.errors import CheckError, InputError, RefusedError, suggest_name
from registry.execution.scheduler.dispatch import group_jobs
from registry.formats.arrays import Arrays, decode_arrays
from registry.handle import Registry
from registry.model.data import Split
from registry.model.job_graph import JobSpec
from registry.model.money import LOCAL_BUDGET, format_micro_dollars
from registry.model.risks import add_risk_sample_sizes, describe_risk_examples, prefix_risk_name
from registry.model.states import JobState, Status
from registry.project.boundary import ProjectBoundary
from registry.registration import changes, installation, register
from registry.registration.draft import Draft


@dataclass(frozen=True)
class RunScope:
    """The options that select which of a study's jobs a run executes.

    Attributes:
        open: Whether the run may open the held-out data.
        stand_ins: For a rehearsal, the development split that replaces each held-out split, by held-out name.
        until: The last stage to run, or None for all stages.
        retry: Whether failed jobs are run again.
        frozen: The hash, or a prefix of it, of the only freeze that may be opened, or None for any.
    """

    open: bool = False
    stand_ins: Mapping[str, str] | None = None
    until: str | None = None
    retry: bool = False
    frozen: str | None = None


@dataclass(frozen=True)
class StagePlan:
    """One stage's job counts, and the worst-case cost of its remaining jobs."""

    stage: str
    held_out: bool
    jobs: int
    done: int
    failed: int
    to_do: int
    budget: str
    worst_case: int  # micro-dollars


@dataclass(frozen=True)
class RunPlan:
    """The jobs that a run would execute, with the study's changes and the warnings to show beforehand."""

    development_jobs: list[JobSpec]
    exposed_jobs: list[JobSpec]  # the held-out jobs, or their rehearsals
    stages: list[StagePlan]
    changes: list[str]
    needs_amendment: bool
    warnings: list[str]
    conflict: str | None  # why this host needs an amendment, though the study may be unopened

    def get_worst_case_costs(self, *, held_out_only: bool = False) -> dict[str, int]:
        """Return the most that the remaining jobs could cost, in micro-dollars by budget name.

        Args:
            held_out_only: Whether to count only the stages that use held-out data.
        """
        totals: Counter[str] = Counter()
        for stage in self.stages:
            if stage.held_out or not held_out_only:
                totals[stage.budget] += stage.worst_case
        return dict(totals)


def get_budget_name(draft: Draft, stage: str) -> str:
    """Return the name of the budget that pays for `stage` of the loaded study `draft`.

    This is the stage's own budget if it names one, else the study's, else the default local budget.
    """
    return draft.protocol.stages[stage].budget or draft.settings.budget or LOCAL_BUDGET.name


def build_run_plan(registry: Registry | None, draft: Draft, scope: RunScope) -> RunPlan:
    """Return the plan of a run: the jobs to execute, their worst-case cost, and any warnings.

    Args:
        registry: The registry with the jobs' current states, or None if none exists yet.
        draft: The loaded study.
        scope: The options that select which of the study's jobs to run.

    Raises:
        InputError: `scope` names an unknown stage or data split, a stage is to certify a risk bound on an
            unknown split, or a stage has no timeout although its budget charges by the hour.
    """
    development, exposed_jobs = select_jobs(draft, scope)
    jobs = [*development, *exposed_jobs]
    with registry.db.read() if registry else nullcontext() as connection:
        states = get_states_by_key(connection, jobs)
        by_stage: dict[str, list[JobSpec]] = {}
        for job in jobs:
            by_stage.setdefault(job.stage, []).append(job)
        stages = [
            _build_stage_plan(connection, draft, stage_jobs, states, scope)
            for stage_jobs in by_stage.values()
        ]
        plan = RunPlan(
            development,
            exposed_jobs,
            stages,
            changes=_list_study_changes(
                connection, draft, [job for job in exposed_jobs if job.key not in states]
            ),
            needs_amendment=bool(connection and register.needs_amendment(connection, draft)),
            warnings=[
                *_list_unopened_split_warnings(draft),
                *_list_unmatched_pattern_warnings(draft),
                *_list_certificate_warnings(registry, draft),
                *lint.lint_claims(connection, draft, is_rehearsal=bool(scope.stand_ins)),
            ],
            conflict=installation.find_installation_conflict(connection, draft) if connection else None,
        )
        for name, amount in plan.get_worst_case_costs().items():
            budget = budgets.get_budget(connection, name)
            if budget.guard is not None and amount and budget.reserved + amount > budget.guard:
                remaining = max(0, budget.guard - budget.reserved)
                plan.warnings.append(
                    f'The work needs {format_micro_dollars(amount)} of budget "{name}", which has '
                    f"{format_micro_dollars(remaining)} left under its guard. It will stop there."
                )
    return plan


def require_matching_freeze(
    registry: Registry | None, draft: Draft, scope: RunScope, run_plan: RunPlan
) -> None:
    """Check that the loaded study `draft` is unchanged since the freeze with the hash `scope.frozen`.

    `scope.frozen` may be a prefix of the hash, or None to skip the check. Call this before running any job.

    Args:
        run_plan: The run's plan, whose list of changes is quoted in the error.

    Raises:
        RefusedError: The study is not frozen, has a different freeze, or has changed since.
    """
    if scope.frozen is None:
        return
    previous, manifest = draft.previous, None
    if registry and previous:
        with registry.db.read() as connection:
            manifest = get_freeze_hash(connection, previous.id)
    if manifest is None:
        cause = "it is not frozen"
    elif not manifest.startswith(scope.frozen):
        cause = f"its freeze is {manifest[:16]}"
    elif draft.is_new:
        cause = f"it has changed since: {'; '.join(run_plan.changes[:8])}"
    else:
        return
    raise RefusedError(
        f"{draft.protocol.name} is not as the freeze {scope.frozen[:16]} has it, "
        f"so nothing was run or opened: {cause}.\n"
        "Undo any change, or run it without --open and --frozen to get its present freeze."
    )


def _list_study_changes(
    connection: Connection | None, draft: Draft, new_jobs: Sequence[JobSpec]
) -> list[str]:
    """Return a line for each way in which the loaded study `draft` differs from its last registered version.

    The list is empty if `connection` is None.

    Args:
        new_jobs: The held-out or rehearsal jobs that are not registered yet. The file changes of the
            rehearsal jobs among them are listed too. Comparing versions would miss those changes, because
            editing a file that only a rehearsal read creates no new version.
    """
    rehearsed = changes.describe_changed_files(
        change for job in new_jobs if not job.sealed for change in job.changes
    )
    return (
        list(dict.fromkeys([*changes.describe_draft_changes(connection, draft), *rehearsed]))
        if connection
        else []
    )


def list_plan_advice(draft: Draft) -> list[str]:
    """Return the advice about the loaded study `draft` that only `sealbook plan` shows.

    It recommends an ID column if held-out examples would otherwise be identified by floating-point values.
    """
    if draft.protocol.data is None or draft.protocol.data.identity:
        return []
    held_out = (split for split in draft.splits.values() if split.held_out)
    if not any(column.dtype.kind == "f" for split in held_out for column in split.columns.values()):
        return []
    return [
        "Examples are recognised by their real values, so rescaled ones would pass as new. "
        'Give each a lasting ID, such as "wine-17", and name that column in data.identity.'
    ]


def select_jobs(draft: Draft, scope: RunScope) -> tuple[list[JobSpec], list[JobSpec]]:
    """Return the jobs of the loaded study `draft` that a run with the options in `scope` executes.

    Returns:
        A pair of lists. The first has the development jobs, which need no held-out data. The second has the
        jobs that read held-out data or, in a rehearsal, the development data that replaces it.

    Raises:
        InputError: `scope.until` or `scope.stand_ins` names an unknown stage or split.
    """
    protocol = draft.protocol
    if scope.until is not None and scope.until not in protocol.stages:
        raise InputError(
            f"--until {scope.until}: there is no such stage. {suggest_name(scope.until, protocol.stages)}"
        )
    selected_stages = protocol.find_upstream_stages(scope.until) if scope.until else set(protocol.stages)
    jobs = draft.jobs
    if scope.stand_ins:
        _validate_rehearsal_splits(draft, scope.stand_ins)
        jobs = draft.expand_jobs_with_stand_ins(scope.stand_ins)
    exposed_jobs = [job for job in jobs if job.exposed and job.stage in selected_stages]
    # The freeze requires every development job, not only those that the exposed jobs need.
    development = [job for job in jobs if not job.exposed and (exposed_jobs or job.stage in selected_stages)]
    return development, exposed_jobs


def _validate_rehearsal_splits(draft: Draft, stand_ins: Mapping[str, str]) -> None:
    opened = {split for stage in draft.protocol.stage for split in stage.opens}
    development = [split.name for split in draft.splits.values() if not split.held_out]
    for held_out, stand_in in stand_ins.items():
        if held_out not in opened:
            raise InputError(
                f'--rehearse: no stage opens a split "{held_out}". {suggest_name(held_out, opened)}'
            )
        if stand_in not in development:
            raise InputError(
                f'--rehearse: "{stand_in}" is no development split. {suggest_name(stand_in, development)}'
            )
    if missing := sorted(opened - stand_ins.keys()):
        raise InputError(
            f'--rehearse needs a stand-in for "{missing[0]}" too: --rehearse {missing[0]}=OTHER.'
        )


def get_states_by_key(connection: Connection | None, jobs: Sequence[JobSpec]) -> dict[str, JobState]:
    """Return the state of each of `jobs` that is registered, by job key.

    The result is empty if `connection` is None.
    """
    if connection is None:
        return {}
    requested_keys = {job.key for job in jobs}
    keys = {job_id: key for key, job_id in get_job_ids_by_key(connection).items() if key in requested_keys}
    return {keys[job_id]: state for job_id, state in lifecycle.get_job_states(connection, keys).items()}


def _build_stage_plan(
    connection: Connection | None,
    draft: Draft,
    jobs: list[JobSpec],
    states: Mapping[str, JobState],
    scope: RunScope,
) -> StagePlan:
    stage = draft.protocol.stages[jobs[0].stage]
    budget = budgets.get_budget(connection, get_budget_name(draft, stage.name))
    job_states = [states.get(job.key, JobState(Status.PENDING)) for job in jobs]
    if budget.hourly and stage.timeout is None and not all(state.is_finished for state in job_states):
        raise InputError(
            f'Stage "{stage.name}" would run on the priced budget "{budget.name}", '
            "so it needs a timeout.\n"
            f"Add timeout = SECONDS to it, or use --set {stage.name}.timeout=SECONDS."
        )
    failed = sum(state.status is Status.FAILED for state in job_states)
    # A job running elsewhere has its reservation, but may yet be lost and need another.
    pending_jobs = [
        job
        for job, state in zip(jobs, job_states, strict=True)
        if state.is_active or (scope.retry and state.status is Status.FAILED)
    ]
    group_count = len(group_jobs(pending_jobs, {stage.name: stage.together}))
    cost = group_count * budget.compute_reservation(stage.timeout)
    done = sum(state.is_finished for state in job_states)
    return StagePlan(
        stage.name, jobs[0].sealed, len(jobs), done, failed, len(pending_jobs), budget.name, cost
    )


def _list_unopened_split_warnings(draft: Draft) -> list[str]:
    opened = {split for stage in draft.protocol.stage for split in stage.opens}
    return [
        f'No stage opens the held-out split "{name}".'
        for name in draft.protocol.held_out
        if name not in opened
    ]


def _list_unmatched_pattern_warnings(draft: Draft) -> list[str]:
    boundary = ProjectBoundary(draft.project)
    return [
        f'"{pattern}" in the files of stage "{stage.name}" matches no file in {draft.project.folder}.'
        for stage in draft.protocol.stage
        for pattern in stage.files
        if draft.directory and not any(boundary.expand_pattern(pattern))
    ]


def _list_certificate_warnings(registry: Registry | None, draft: Draft) -> list[str]:
    warnings = []
    for stage in draft.protocol.stage:
        if stage.certifies:
            from registry.stats.risk import describe_insufficient_sample_size

            if (split := draft.splits.get(stage.certifies.split)) is None:
                suggestion = suggest_name(stage.certifies.split, draft.splits)
                raise InputError(
                    f'Stage "{stage.name}" certifies on "{stage.certifies.split}", no split. {suggestion}'
                )
            risks = add_risk_sample_sizes(
                stage.certifies.model_dump(), split.n, partial(_load_split_columns, registry, split)
            )
            for name, risk in risks.items():
                terms = risk | {"delta": stage.certifies.delta}
                if "n" in risk and (
                    shortfall_reason := describe_insufficient_sample_size(
                        terms, risk["n"], describe_risk_examples(risk)
                    )
                ):
                    reason = f'in split "{split.name}", {prefix_risk_name(name, shortfall_reason)}'
                    warnings.append(f'Stage "{stage.name}" will fall back: {reason}.')
    return warnings


def _load_split_columns(registry: Registry | None, split: Split) -> Arrays | None:
    """Return the columns of the data `split`, from memory if it is loaded, or else from the registry's store.

    Return None if the stored file is missing or damaged.
    """
    if split.columns or registry is None:
        return split.columns
    try:
        return decode_arrays(registry.store.get_buffer(split.sha256))
    except CheckError:
        return None
