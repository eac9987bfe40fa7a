"""Runs a study and prints a summary. The command `sealbook run` and the function `sealbook.run` share it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from registry.audit.audit import run_audit
from registry.db.engine.location import DatabaseLocation
from registry.errors import InputError
from registry.execution.devices import discovery, selection
from registry.execution.scheduler import pool
from registry.execution.scheduler.dispatch import RunObserver
from registry.execution.scheduler.meter import Meter
from registry.execution.scheduler.plan import RunScope
from registry.execution.scheduler.pool import Pool
from registry.execution.scheduler.run import PoolSelector, RunOutcome, RunRequest, execute_run
from registry.handle import Registry
from registry.model.states import Status
from registry.protocol import overrides
from registry.protocol.python_studies import StudyDefinition
from registry.registration.draft import StudyOptions
from registry.studies.arguments import find_study, parse_hash_prefix
from registry.terminal import results
from registry.terminal.audit_summary import render_audit_summary
from registry.terminal.output import create_console, print_error, render_text
from registry.terminal.output_format import OutputFormat
from registry.terminal.progress import RunProgressDisplay


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options of the command `sealbook run`, before they are parsed.

    The Python function `sealbook.run` takes the same options as keyword arguments.
    """

    open: bool = False
    frozen: str | None = None
    rehearse: Sequence[str] = ()
    until: str | None = None
    retry: bool = False
    amend: str | None = None
    data: str | None = None
    set: Sequence[str] = ()
    unset: Sequence[str] = ()
    as_name: str | None = None
    budget: str | None = None
    device: str | None = None
    max_jobs: int | None = None
    threads: int | None = None
    scheduler: str | None = None
    meter_command: str | None = None
    meter_every: float = 30


def build_run_request(
    study: str | StudyDefinition, options: RunOptions, resources: ExitStack | None
) -> RunRequest:
    """Validate the options of `sealbook run`, and return a `RunRequest` that describes what to run.

    Args:
        study: The study's definition, the path of its definition file, or its name.
        resources: If `options` names a Dask scheduler, the connection to it is registered on this exit stack,
            which closes it. With None, no connection is made, so the request can list jobs but not run them.

    Raises:
        InputError: An option is malformed, or `options.open` and `options.rehearse` are both set.
    """
    if options.open and options.rehearse:
        raise InputError("--rehearse keeps the held-out splits sealed, so it cannot go with --open.")
    parsed_overrides = overrides.parse_overrides(options.set)
    frozen = parse_hash_prefix("--frozen", options.frozen, "the hash of a freeze")
    return RunRequest(
        StudyOptions(
            study, options.as_name, parsed_overrides, tuple(options.unset), options.data, options.budget
        ),
        RunScope(
            options.open, _parse_rehearsal_splits(options.rehearse), options.until, options.retry, frozen
        ),
        _build_pool_selector(options, resources),
        options.amend,
        Meter(options.meter_command, options.meter_every) if options.meter_command else None,
        options.threads,
    )


def run_study_and_print_summary(
    location: DatabaseLocation, run_request: RunRequest, output_format: OutputFormat, resources: ExitStack
) -> tuple[RunOutcome, int]:
    """Run the study that `run_request` describes, then print its results and a quick integrity audit.

    Args:
        location: The database of the registry.
        resources: The exit stack that closes what the run opens.

    Returns:
        The outcome of the run, and the exit code for the process.

    Raises:
        RefusedError: A check stopped the run partway. The error is raised after the summary has been printed.
    """
    output_console = create_console(stderr=output_format is not OutputFormat.table)
    with RunProgressDisplay(output_console) as progress_display:
        outcome = execute_run(location, run_request, progress_display, resources)
    registry, job_counts, study = outcome.registry, outcome.summary, outcome.version.study
    counts = {
        "run": job_counts.ran_count,
        "already done": job_counts.already_finished_count,
        "failed or interrupted": len(job_counts.unsuccessful),
        "waiting on those": job_counts.blocked_count,
    }
    phrases = [f"{count} {label}" for label, count in counts.items() if count or label == "run"]
    output_console.print(f"Jobs: {', '.join(phrases)}.")
    registry.db.run_with_reconnect(
        lambda: results.print_results(
            registry, find_study(registry, f"{study}@{outcome.version.number}"), output_format
        )
    )

    def print_audit_summary() -> bool:
        audit_report = run_audit(registry, study, quick=True)
        output_console.print(render_audit_summary(registry, audit_report, study))
        return bool(audit_report.problems)

    has_problems = registry.db.run_with_reconnect(print_audit_summary)
    if outcome.awaits_opening:
        message = f"Frozen. The rest needs an opening, which cannot be undone: sealbook run {study} --open"
        output_console.print(render_text(message, "bold"), soft_wrap=True)
    if any(state.status is Status.FAILED for state in job_counts.unsuccessful):
        print_error(
            "Failed", "a failed job runs again with --retry, or when its source or parameters change."
        )
    elif job_counts.unsuccessful:
        print_error("Interrupted", "repeat the command to resume.")
    if job_counts.refusal:
        raise job_counts.refusal
    return outcome, job_counts.exit_code or int(has_problems)


def _build_pool_selector(options: RunOptions, resources: ExitStack | None) -> PoolSelector:
    if options.scheduler is None:
        # A mistyped device is refused before any data is loaded, and by `plan` too.
        discovery.resolve_devices(options.device)

        def select_local_pool(uses_torch: bool, observer: RunObserver) -> Callable[[Registry], Pool]:
            device_names = selection.select_usable_devices(
                options.device, uses_torch=uses_torch, note=observer.show_note
            )
            return lambda registry: pool.LocalPool(registry, device_names, options.max_jobs)

        return select_local_pool

    from registry.execution.scheduler import cluster

    gpus = cluster.parse_cluster_device(options.device)
    client = resources.enter_context(cluster.connect_to_scheduler(options.scheduler)) if resources else None

    def select_cluster_pool(uses_torch: bool, observer: RunObserver) -> Callable[[Registry], Pool]:
        return lambda registry: cluster.ClusterPool(
            registry, client, gpus, options.max_jobs, observer.show_note, uses_torch
        )

    return select_cluster_pool


def _parse_rehearsal_splits(pairs: Iterable[str]) -> dict[str, str]:
    parsed = {}
    for pair in (part for argument in pairs for part in argument.split(",")):
        held_out, equals, stand_in = (part.strip() for part in pair.partition("="))
        if not (held_out and equals and stand_in):
            raise InputError(f'--rehearse takes HELD=OTHER, such as test=validation, not "{pair}".')
        parsed[held_out] = stand_in
    return parsed
