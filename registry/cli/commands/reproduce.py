"""The command `sealbook reproduce`, which runs a finished job again and compares the outputs."""

from typing import TYPE_CHECKING, Annotated

import typer

from registry.cli.options import FormatOption, open_registry, parse_row_id
from registry.display import format_count
from registry.terminal.output_format import OutputFormat

if TYPE_CHECKING:
    from registry.maintenance.rerun.reproduction import Reproduction
    from registry.model.row_set import RowSet

Device = Annotated[
    str | None,
    typer.Option("--device", metavar="D", help="cpu, cuda or cuda:0. Default: one like the job's own."),
]
Threads = Annotated[
    int | None,
    typer.Option(
        "--threads", metavar="N", min=1, max=1024, help="The thread count, if `run --threads` set one."
    ),
]
_MAX_LISTED_DIFFERENCES = 40


def reproduce_and_compare_job(
    context: typer.Context,
    job_id: Annotated[
        str, typer.Argument(metavar="JOB_ID", help="The ID of a finished job.", show_default=False)
    ],
    device: Device = None,
    threads: Threads = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Run a job again from its stored source and inputs. Exits with 1 unless its outputs are identical.

    Nothing is recorded, and reproducing a held-out job does not count as a new opening.

    Example: sealbook reproduce 3 --device cpu
    """
    from registry.maintenance.rerun import reproduction
    from registry.maintenance.rerun.rerun_process import RerunOptions
    from registry.terminal.output import print_rows

    parsed_job_id = parse_row_id(job_id, "a job ID. `sealbook runs STUDY` lists them")
    options = RerunOptions(print_progress_note, device, threads, shows_output=True)
    comparison = reproduction.reproduce_job(open_registry(context), parsed_job_id, options)
    if output_format is OutputFormat.table:
        _print_reproduction(comparison)
    else:
        print_rows(_build_reproduction_rows(parsed_job_id, comparison), output_format)
    raise typer.Exit(int(not comparison.is_identical))


def print_progress_note(note: str) -> None:
    """Print the progress message `note` to standard error."""
    from registry.terminal.output import create_console, render_text

    create_console(stderr=True).print(render_text(note), soft_wrap=True)


def _print_reproduction(reproduction: "Reproduction") -> None:
    from registry.terminal.output import build_table, create_console, print_error, render_text

    out = create_console()
    timings = list(
        dict.fromkeys(difference.name for difference in reproduction.differences if difference.is_timing)
    )
    if reproduction.failure is not None:
        print_error(f"Failed: {reproduction.job_name}", f"\n{reproduction.failure}", out)
    elif reproduction.is_identical:
        outputs = format_count(reproduction.compared_count, "output")
        message = f"Identical: {reproduction.job_name}, in {outputs}."
        out.print(render_text(message, "bold green"), soft_wrap=True)
    else:
        out.print(render_text(f"Different: {reproduction.job_name}.", "bold red"), soft_wrap=True)
        rows = [
            (
                difference.kind,
                difference.name,
                f"{value_diff.differing_count:,} of {value_diff.value_count:,}",
                value_diff.max_difference,
                value_diff.recorded,
                value_diff.actual,
            )
            for difference in reproduction.differences
            if not difference.is_timing and (value_diff := difference.diff)
        ]
        columns = ["kind", "name", "values that differ", "by at most"]
        columns += [] if reproduction.is_held_out else ["recorded", "now"]
        out.print(
            build_table(columns, (row[: len(columns)] for row in rows[:_MAX_LISTED_DIFFERENCES]), digits=8)
        )
        if rows[_MAX_LISTED_DIFFERENCES:]:
            out.print(
                render_text(f"{len(rows) - _MAX_LISTED_DIFFERENCES:,} more; --format csv lists them all.")
            )
    if timings:
        out.print(
            render_text(f"Timings differ, as expected: {', '.join(timings[:_MAX_LISTED_DIFFERENCES])}."),
            soft_wrap=True,
        )
    if reproduction.changes:
        changes = (
            (change.kind, change.name, change.recorded and change.recorded[:12], change.current)
            if change.kind == "project file"
            else (change.kind, change.name, change.recorded, change.current)
            for change in reproduction.changes
        )
        out.print(
            build_table(["kind", "name", "recorded", "now"], changes, "What differs in the environment")
        )
    else:
        out.print("Nothing on record differs in the environment.")


def _build_reproduction_rows(job_id: int, reproduction: "Reproduction") -> "RowSet":
    from registry.model.row_set import RowSet

    verdict = (
        "identical"
        if reproduction.is_identical
        else "different"
        if reproduction.failure is None
        else "failed"
    )
    empty_cells = (None,) * 4
    rows: list[tuple[object, ...]] = [
        ("job", "job", reproduction.job_name, *empty_cells, None, reproduction.failure)
    ]
    for difference in reproduction.differences:
        value_diff, category = difference.diff, "timing" if difference.is_timing else "output"
        sizes = (
            value_diff.value_count,
            value_diff.differing_count,
            value_diff.unmatched_count,
            value_diff.max_difference,
        )
        rows.append(
            (category, difference.kind, difference.name, *sizes, value_diff.recorded, value_diff.actual)
        )
    rows += [
        ("environment", change.kind, change.name, *empty_cells, change.recorded, change.current)
        for change in reproduction.changes
    ]
    columns = ["about", "kind", "name", "values", "differing", "unmatched", "largest", "recorded", "now"]
    return RowSet(["job_id", "verdict", *columns], [(job_id, verdict, *row) for row in rows])
