"""The command `sealbook runs`, which lists a study's jobs and trials with their parameters and metrics."""

import glob
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated, Any

import typer

from registry.cli.options import FormatOption, StudyArgument, open_registry
from registry.display import format_count
from registry.errors import InputError, suggest_name
from registry.model.row_set import RowSet
from registry.model.states import Status
from registry.studies.arguments import find_study
from registry.terminal.output_format import OutputFormat

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

    from registry.views.runs import RunColumn, RunTable

DEFAULT_TABLE_ROWS = 50
_MAX_CELL_WIDTH = 24
_COLUMN_GAP = 2
_MAX_NAMED_OMITTED_COLUMNS = 6


def print_runs(
    context: typer.Context,
    study: StudyArgument,
    stage: Annotated[str | None, typer.Option(metavar="NAME", help="Default: every stage.")] = None,
    sort: Annotated[
        str | None, typer.Option(metavar="METRIC", help="A metric or a parameter. The lowest comes first.")
    ] = None,
    descending: Annotated[bool, typer.Option("--descending", help="Put the highest first.")] = False,
    limit: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, help=f"Default: {DEFAULT_TABLE_ROWS} rows in a table, and all in CSV or JSON."
        ),
    ] = None,
    metrics: Annotated[
        list[str] | None,
        typer.Option("--metric", metavar="NAME", help="Show only these metrics; * stands for any text."),
    ] = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """List a study's jobs and trials, with the parameters that vary and each metric's last value.

    Example: sealbook runs layerdrop-digits --sort validation_ce --limit 5
    """
    from dataclasses import replace

    from registry.terminal.output import create_console, print_rows
    from registry.views.runs import load_run_table

    if descending and sort is None:
        raise InputError("--descending needs --sort METRIC.")
    registry = open_registry(context)
    version_name = find_study(registry, study)
    with registry.db.read() as connection:
        study_runs = load_run_table(connection, version_name, stage)
    sort_column = None if sort is None else study_runs.get_column(sort)
    if sort_column:
        study_runs = study_runs.sort_by_column(sort_column.label, descending)
    if metrics:
        study_runs = replace(
            study_runs, metrics=_select_metric_names(study_runs.metrics, metrics, sort_column)
        )
    if output_format is not OutputFormat.table:
        row_set = study_runs.to_row_set()
        print_rows(RowSet(row_set.columns, list(row_set.rows)[:limit]), output_format)
        return
    order_label = (
        f", {'highest' if descending else 'lowest'} {sort_column.label} first" if sort_column else ""
    )
    out = create_console()
    for i, (name, stage_runs) in enumerate(study_runs.split_by_stage().items()):
        out.line(min(i, 1))
        _print_stage_runs(
            out, name, order_label, stage_runs, sort_column, DEFAULT_TABLE_ROWS if limit is None else limit
        )


def _select_metric_names(names: list[str], patterns: list[str], sort_column: "RunColumn | None") -> list[str]:
    """Return the metric names to display: those of `names` that match any of `patterns`.

    Args:
        patterns: Metric names, in which `*` matches any text.
        sort_column: The column that the rows are sorted by, if any. If it is a metric, its name is returned
            first, even if no pattern matches it.

    Raises:
        InputError: A pattern matches no name.
    """
    selected = [sort_column.key] if sort_column and sort_column.kind == "metric" else []
    for pattern in patterns:
        escaped_pattern = "*".join(map(glob.escape, pattern.split("*")))
        if not (matches := [name for name in names if fnmatchcase(name, escaped_pattern)]):
            raise InputError(f'These runs have no metric "{pattern}". {suggest_name(pattern, names)}')
        selected += matches
    return list(dict.fromkeys(selected))


def _print_stage_runs(
    out: "Console",
    stage: str,
    order_label: str,
    stage_runs: "RunTable",
    sort_column: "RunColumn | None",
    limit: int,
) -> None:
    from rich.text import Text

    from registry.terminal.output import build_table, render_text

    visible_runs, total = stage_runs.runs[:limit], len(stage_runs.runs)
    count = (
        f"{len(visible_runs):,} of {total:,} runs"
        if len(visible_runs) < total
        else format_count(total, "run")
    )
    out.print(Text.assemble(render_text(stage, "bold"), render_text(f": {count}{order_label}", "none")))

    candidate_columns = _sort_columns_by_priority(
        stage_runs, sort_column, all_done=all(run.status is Status.DONE for run in visible_runs)
    )
    cells: dict[RunColumn, list[Text]] = {}
    widths: dict[RunColumn, int] = {}
    for column in candidate_columns:
        column_cells = [_render_cell(column, column.get_value(run)) for run in visible_runs]
        width = max(
            [cell.cell_len for cell in column_cells]
            + [min(render_text(column.label).cell_len, _MAX_CELL_WIDTH)]
        )
        if sum(widths.values()) + _COLUMN_GAP * len(widths) + width <= out.width or not widths:
            cells[column], widths[column] = column_cells, width
        elif column.kind == "metric":
            break
    columns = sorted(
        cells, key=lambda column: ("builtin", "param", "metric").index(_get_column_group(column))
    )
    grid = build_table([column.label for column in columns], zip(*(cells[c] for c in columns), strict=True))
    for column, grid_column in zip(columns, grid.columns, strict=True):
        is_numeric = any(type(column.get_value(run)) in (int, float) for run in visible_runs)
        grid_column.width, grid_column.justify = widths[column], "right" if is_numeric else "left"
    out.print(grid)

    if omitted_labels := [
        column.label for column in candidate_columns if column not in cells and column.kind != "builtin"
    ]:
        suffix = f" and {len(omitted_labels) - _MAX_NAMED_OMITTED_COLUMNS:,} more" * (
            len(omitted_labels) > _MAX_NAMED_OMITTED_COLUMNS
        )
        advice = "--metric NAME chooses, and --format csv has all."
        out.print(
            render_text(
                f"No room for {', '.join(omitted_labels[:_MAX_NAMED_OMITTED_COLUMNS])}{suffix}. {advice}",
                "dim",
            )
        )


def _sort_columns_by_priority(
    stage_runs: "RunTable", sort_column: "RunColumn | None", *, all_done: bool
) -> list["RunColumn"]:
    """Return the columns of the table `stage_runs`, with the most important first.

    The order decides which columns are displayed when the terminal is too narrow for all of them.

    Args:
        stage_runs: The table of one stage's jobs and trials.
        sort_column: The column that the rows are sorted by, if any. It follows the job ID and the trial.
        all_done: Whether every displayed run has the status "done". If so, the status column is omitted.
    """
    builtin_columns = {column.key: column for column in stage_runs.columns if column.kind == "builtin"}
    params = [column for column in stage_runs.columns if column.kind == "param"]
    metrics = [column for column in stage_runs.columns if column.kind == "metric"]
    lead_column = sort_column if sort_column in stage_runs.columns else next(iter(metrics), None)
    status = None if all_done else builtin_columns["status"]
    ordered_columns = [
        builtin_columns["job_id"],
        builtin_columns.get("trial"),
        lead_column,
        status,
        *params,
        *metrics,
        builtin_columns["seconds"],
    ]
    return [column for column in dict.fromkeys(ordered_columns) if column]


def _get_column_group(column: "RunColumn") -> str:
    return "metric" if column.label == "seconds" else column.kind


def _render_cell(column: "RunColumn", value: Any) -> "Text":
    from registry.terminal.output import render_text
    from registry.views.runs import to_cell_value

    if column.label == "seconds" and value is not None:
        return render_text(f"{value:,.1f}")
    if column.kind != "param" or value is None:
        return render_text(value, digits=5)
    cell = render_text(
        f"{value:g}" if type(value) is float else " ".join(str(to_cell_value(value)).split()), "none"
    )
    if cell.cell_len > _MAX_CELL_WIDTH:  # long values, such as paths, mostly differ at their ends
        half = _MAX_CELL_WIDTH // 2
        cell = cell[: half - 1].append("…").append(cell[-half:])
    return cell
