"""The commands `sealbook run`, which runs a study, and `sealbook plan`, which previews that run."""

from contextlib import ExitStack
from dataclasses import astuple
from typing import TYPE_CHECKING, Annotated, Any

import typer

from registry.cli.options import FormatOption, StudyArgument, get_database_location
from registry.terminal.output_format import OutputFormat

if TYPE_CHECKING:
    from registry.execution.scheduler.run import RunRequest


def _build_option(flag: str, metavar: str | None, description: str, panel: str, **kwargs: Any) -> Any:
    return typer.Option(
        flag, metavar=metavar, help=description, rich_help_panel=panel, show_default=False, **kwargs
    )


_SCOPE_PANEL, _STUDY_PANEL, _RESOURCES_PANEL = "How far", "What (remembered)", "Where, and at what cost"
Open = Annotated[
    bool,
    _build_option(
        "--open", None, "Open the held-out splits after the freeze. An opening is final.", _SCOPE_PANEL
    ),
]
Frozen = Annotated[
    str | None,
    _build_option(
        "--frozen", "HASH", "Refuse to go on unless the study is as this freeze has it.", _SCOPE_PANEL
    ),
]
Rehearse = Annotated[
    list[str] | None,
    _build_option("--rehearse", "HELD=OTHER", "Run the later stages on a stand-in split.", _SCOPE_PANEL),
]
Until = Annotated[
    str | None, _build_option("--until", "STAGE", "Run only this stage and what it needs.", _SCOPE_PANEL)
]
Retry = Annotated[bool, _build_option("--retry", None, "Try failed jobs again.", _SCOPE_PANEL)]
Amend = Annotated[
    str | None, _build_option("--amend", "WHY", "Accept a change to a study that was opened.", _SCOPE_PANEL)
]
DataPath = Annotated[
    str | None, _build_option("--data", "PATH", "A file or directory, for the loader's `path`.", _STUDY_PANEL)
]
Set = Annotated[
    list[str] | None,
    _build_option("--set", "KEY=VALUE", "Override STAGE.PARAM or data.ARG. Repeatable.", _STUDY_PANEL),
]
Unset = Annotated[
    list[str] | None, _build_option("--unset", "KEY", "Forget a remembered override.", _STUDY_PANEL)
]
As = Annotated[
    str | None,
    _build_option("--as", "NAME", "Run it as a separate study, reusing finished jobs.", _STUDY_PANEL),
]
BudgetName = Annotated[
    str | None, _build_option("--budget", "NAME", "Reserve from this budget.", _STUDY_PANEL)
]
Device = Annotated[
    str | None,
    _build_option(
        "--device",
        "D",
        "cpu, cuda:0 or cuda:0,cuda:1. Default: all usable GPUs, or the CPU.",
        _RESOURCES_PANEL,
    ),
]
MaxJobs = Annotated[
    int | None,
    _build_option(
        "--max-jobs",
        "N",
        "Jobs at once. Default: one per GPU, or per core up to 8.",
        _RESOURCES_PANEL,
        min=1,
        max=1024,
    ),
]
Threads = Annotated[
    int | None,
    _build_option(
        "--threads",
        "N",
        "Per job. Default: 1 in a grid; all cores if lone or timed.",
        _RESOURCES_PANEL,
        min=1,
        max=1024,
    ),
]
Scheduler = Annotated[
    str | None,
    _build_option(
        "--scheduler", "ADDRESS", "Hand the jobs to this Dask scheduler's workers.", _RESOURCES_PANEL
    ),
]
MeterCommand = Annotated[
    str | None,
    _build_option(
        "--meter-command", "CMD", "A shell command that prints the dollars spent so far.", _RESOURCES_PANEL
    ),
]
MeterEvery = Annotated[
    float,
    _build_option(
        "--meter-every", "SECONDS", "How often to run it. Default: 30.", _RESOURCES_PANEL, min=0.1, max=86400
    ),
]


def _run_or_plan_study(
    context: typer.Context,
    study: StudyArgument,
    open_: Open = False,
    frozen: Frozen = None,
    rehearse: Rehearse = None,
    until: Until = None,
    retry: Retry = False,
    amend: Amend = None,
    data: DataPath = None,
    set_: Set = None,
    unset: Unset = None,
    as_name: As = None,
    budget: BudgetName = None,
    device: Device = None,
    max_jobs: MaxJobs = None,
    threads: Threads = None,
    scheduler: Scheduler = None,
    meter_command: MeterCommand = None,
    meter_every: MeterEvery = 30,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    from registry.api import run_study

    options = run_study.RunOptions(
        open=open_,
        frozen=frozen,
        rehearse=rehearse or (),
        until=until,
        retry=retry,
        amend=amend,
        data=data,
        set=set_ or (),
        unset=unset or (),
        as_name=as_name,
        budget=budget,
        device=device,
        max_jobs=max_jobs,
        threads=threads,
        scheduler=scheduler,
        meter_command=meter_command,
        meter_every=meter_every,
    )
    if context.info_name == "plan":
        _print_plan(context, run_study.build_run_request(study, options, None), output_format)
        return
    with ExitStack() as resources:
        request = run_study.build_run_request(study, options, resources)
        raise typer.Exit(
            run_study.run_study_and_print_summary(
                get_database_location(context), request, output_format, resources
            )[1]
        )


RUN_HELP = """Run what is not done, up to the freeze; with --open, to the results.

Example: sealbook run layerdrop-digits --open
"""
PLAN_HELP = """Show what `run` would do, what changed, and the worst-case cost. Writes nothing.

Example: sealbook plan layerdrop-digits --set train.epochs=20
"""


def add_run_commands(app: typer.Typer, panel: str) -> None:
    """Register the commands `plan` and `run` on `app`, in the help panel `panel`."""
    app.command("plan", help=PLAN_HELP, rich_help_panel=panel)(_run_or_plan_study)
    app.command("run", help=RUN_HELP, rich_help_panel=panel)(_run_or_plan_study)


def _print_plan(context: typer.Context, request: "RunRequest", output_format: OutputFormat) -> None:
    from registry.execution.scheduler import plan
    from registry.handle import Registry
    from registry.model.money import MICROS_PER_DOLLAR, format_micro_dollars
    from registry.model.row_set import RowSet
    from registry.registration.draft import prepare_draft
    from registry.seal import caveat_warnings
    from registry.terminal.output import build_table, create_console, print_rows, redact_message, render_text

    if registry := Registry.find(get_database_location(context)):
        context.call_on_close(registry.db.close)
    draft = prepare_draft(get_database_location(context), registry, request.options)
    run_plan = plan.build_run_plan(registry, draft, request.scope)
    plan.require_matching_freeze(registry, draft, request.scope, run_plan)
    out = create_console(stderr=output_format is not OutputFormat.table)
    version_number = (draft.previous.number if draft.previous else 0) + draft.is_new
    out.print(render_text(f"{draft.protocol.name} v{version_number}{' (new)' * draft.is_new}", "bold"))
    columns = ["stage", "held_out", "jobs", "done", "failed", "to_do", "budget", "worst_case"]
    if output_format is OutputFormat.table:
        rows = [
            (
                stage_plan.stage,
                "yes" * stage_plan.held_out,
                *astuple(stage_plan)[2:-1],
                format_micro_dollars(stage_plan.worst_case),
            )
            for stage_plan in run_plan.stages
        ]
        out.print(build_table([column.replace("_", " ") for column in columns], rows))
    else:
        print_rows(
            RowSet(
                columns,
                [
                    (*astuple(stage_plan)[:-1], stage_plan.worst_case / MICROS_PER_DOLLAR)
                    for stage_plan in run_plan.stages
                ],
            ),
            output_format,
        )

    lines = [(f"Changed: {change}", "") for change in run_plan.changes]
    lines += [(redact_message(f"Set: {key}={value}"), "") for key, value in draft.settings.overrides.items()]
    lines += [(f"Data: {draft.facts:.1000}", "")] * (draft.facts != "{}")
    lines += [
        (f'Worst case: {format_micro_dollars(cost)} of budget "{name}".', "")
        for name, cost in run_plan.get_worst_case_costs().items()
    ]
    lines += [(note, "yellow") for note in (*draft.notes, *run_plan.warnings)]
    lines += [(f"Advice: {line}", "") for line in plan.list_plan_advice(draft)]
    if registry and draft.previous and not draft.is_new:
        with registry.db.read() as connection:
            standing_warning = caveat_warnings.format_opening_warning(registry, connection, draft.previous)
    else:
        standing_warning = caveat_warnings.format_seen_before_warning(draft.protocol)
    if standing_warning:
        lines.append((standing_warning, "yellow"))
    if run_plan.needs_amendment and not request.amendment:
        lines.append(('The study has been opened, so `run` will need --amend "reason".', "yellow"))
    if run_plan.conflict and not request.amendment:
        lines.append((f"`run` will refuse: {run_plan.conflict}", "yellow"))
    for line, style in lines:
        out.print(render_text(line, style), soft_wrap=True)
