"""The commands `sealbook examples` and `sealbook mirror`, which export a study's data for other tools."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from registry import progress
from registry.cli.options import StudyArgument, open_registry
from registry.display import format_count
from registry.studies.arguments import find_study


class Tracker(StrEnum):
    """An experiment tracker that `sealbook mirror` can write to."""

    wandb = "wandb"


def write_examples_table(
    context: typer.Context,
    study: StudyArgument,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", help="A .parquet or .csv file.", show_default=False),
    ],
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Only this split.")] = None,
    stage: Annotated[str | None, typer.Option(metavar="NAME", help="Only this stage's outcomes.")] = None,
) -> None:
    """Write a study's per-example scores and predictions as one table, for DuckDB or pandas.

    Example: sealbook examples layerdrop-digits -o outcomes.parquet --split test
    """
    from registry.export.examples import export_examples
    from registry.terminal.output import create_console, render_text

    registry = open_registry(context)
    with progress.track_task("Writing the examples"):
        row_count = export_examples(
            registry, find_study(registry, study).study, output.expanduser(), split=split, stage=stage
        )
    create_console().print(
        render_text(f"Wrote {format_count(row_count, 'row')} to {output}."), soft_wrap=True
    )


def mirror_study(
    context: typer.Context,
    study: StudyArgument,
    to: Annotated[Tracker, typer.Option(case_sensitive=False, help="The tracker.", show_default=False)],
    project: Annotated[
        str, typer.Option(metavar="NAME", envvar="WANDB_PROJECT", help="The project to write to.")
    ] = "sealbook",
    entity: Annotated[str | None, typer.Option(metavar="NAME", help="Its team. Default: your own.")] = None,
) -> None:
    """Copy a study's parameters, curves and results to Weights & Biases. The registry is only read.

    Example: sealbook mirror layerdrop-digits --to wandb
    """
    from registry.export.mirror import mirror_to_wandb
    from registry.export.secret_check import SecretCheck
    from registry.export.tracker_runs import build_tracker_runs
    from registry.terminal.output import create_console, render_text

    registry = open_registry(context)
    version_name = find_study(registry, study)
    secret_check = SecretCheck(registry)
    # Scan every run for secrets before sending the first.
    for run in build_tracker_runs(registry, version_name):
        secret_check.scan_exported_text(run.serialize_text_fields(), f'the run "{run.kind}"')
    secret_check.require_no_secrets("nothing was mirrored")
    group, run_count = f"{version_name.plain} v{version_name.version}", 0
    for run in mirror_to_wandb(
        build_tracker_runs(registry, version_name), group=group, project=project, entity=entity
    ):
        create_console(stderr=True).print(render_text(f"  {run.name}", "dim"), soft_wrap=True)
        run_count += 1
    message = f'Mirrored {format_count(run_count, "run")} to {to}: project "{project}", group "{group}".'
    create_console().print(render_text(message), soft_wrap=True)
