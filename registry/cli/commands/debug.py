"""The command `sealbook debug`, which runs one job in the current process and records nothing."""

from typing import Annotated

import typer

from registry.cli.commands.run import DataPath, Device, Rehearse, Set
from registry.cli.options import StudyArgument, get_database_location


def debug_stage(
    context: typer.Context,
    study: StudyArgument,
    stage: Annotated[str, typer.Argument(metavar="STAGE", help="The stage to run.", show_default=False)],
    rehearse: Rehearse = None,
    data: DataPath = None,
    set_: Set = None,
    device: Device = None,
) -> None:
    """Run one job in this process, so that breakpoint() works. Sees no held-out data, and keeps nothing.

    It runs the stage's first failed job, or its first job if none failed. --set picks another, for this run.

    Example: sealbook debug layerdrop-digits train --set train.seed=2
    """
    from registry.api import run_study
    from registry.execution.devices import discovery
    from registry.execution.scheduler import debugging
    from registry.handle import Registry
    from registry.registration.draft import prepare_draft
    from registry.terminal.output import create_console, print_error, render_text

    options = run_study.RunOptions(rehearse=rehearse or (), data=data, set=set_ or (), device=device)
    request, stderr = run_study.build_run_request(study, options, None), create_console(stderr=True)
    if registry := Registry.find(get_database_location(context)):
        context.call_on_close(registry.db.close)
    draft = prepare_draft(get_database_location(context), registry, request.options)
    job = debugging.choose_debug_job(registry, draft, stage, dict(request.scope.stand_ins or {}))
    device_slot = discovery.build_device_slot(
        discovery.resolve_devices(device)[0],
        discovery.choose_thread_count(job_count=1, timed=False),
        timed=False,
    )
    stderr.print(render_text(f"Debugging {job.label} on {device_slot.device}.", "bold"))
    worker_result = debugging.run_debug_job(registry, draft, job, device_slot)
    if worker_result.failure:
        print_error(f"Failed: {job.label}", f"\n{worker_result.failure.full.reason}")
        raise typer.Exit(worker_result.failure.full.exit_code)
    (job_result,) = worker_result.jobs.values()
    outcome = "finished" if job_result.divergence is None else f"diverged ({job_result.divergence})"
    stderr.print(render_text(f"It {outcome} in {worker_result.seconds:.1f} s. Nothing was kept."))
