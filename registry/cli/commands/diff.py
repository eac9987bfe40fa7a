"""The command `sealbook diff`, which compares jobs or study versions side by side."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from registry.cli.options import FormatOption, open_registry
from registry.studies.arguments import find_study
from registry.terminal.output_format import OutputFormat

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

    from registry.views.diff import DiffRow, DiffSection, Patch, TargetComparison

_LINE_STYLES = {"+": "green", "-": "red", "@": "cyan", "\\": "dim"}
_MAX_PATCH_LINES = 200
_NAME_WIDTH, _SIDE_WIDTH = 24, 14


def show_diff(
    context: typer.Context,
    targets: Annotated[
        list[str],
        typer.Argument(
            metavar="A B...", help="Job IDs, or else versions such as wine@1 and wine.", show_default=False
        ),
    ],
    study: Annotated[
        str | None, typer.Option("--study", metavar="STUDY", help="Show jobs only as this study may.")
    ] = None,
    show_all: Annotated[bool, typer.Option("--all", help="Equal rows too, and nothing cut short.")] = False,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Compare jobs, or versions of studies: parameters, source, files, packages, hardware and results.

    Example: sealbook diff 1 2
    """
    from registry.model.row_set import RowSet
    from registry.protocol.paths import is_protocol_path
    from registry.terminal.output import create_console, print_rows, render_text
    from registry.views.diff import compare_targets

    registry = open_registry(context)
    names = [find_study(registry, target).study if is_protocol_path(target) else target for target in targets]
    visible_study = find_study(registry, study) if study else None
    comparison = compare_targets(
        registry, names, visible_study, unlimited=show_all or output_format is not OutputFormat.table
    )
    if output_format is OutputFormat.table:
        _print_comparison(create_console(), comparison, show_all)
    else:
        rows = comparison.to_row_set(include_equal=show_all)
        if output_format is OutputFormat.csv:
            rows = RowSet(rows.columns, (tuple(map(_to_csv_cell, row)) for row in rows.rows))
        print_rows(rows, output_format)
    for note in comparison.notes:
        create_console(stderr=output_format is not OutputFormat.table).print(render_text(note, "yellow"))


def _to_csv_cell(value: object) -> object:
    return json.dumps(value) if isinstance(value, list | tuple | dict) else value


def _print_comparison(out: "Console", comparison: "TargetComparison", show_all: bool) -> None:
    from registry.terminal.output import render_text

    labels = [side.label for side in comparison.sides]
    if sections := [section for section in comparison.sections if section.differing_count or show_all]:
        # If the columns do not fit the width, split them into tables that each repeat the first column.
        sides_per_table = max((out.width - _NAME_WIDTH) // _SIDE_WIDTH - 1, 1)
        for start in range(1, len(labels), sides_per_table):
            out.line(int(start > 1))
            out.print(
                _build_comparison_table(
                    sections, labels, [0, *range(len(labels))[start : start + sides_per_table]], show_all
                )
            )
    for patch in comparison.patches:
        _print_patch(out, patch, show_all)
    if not comparison.differs:
        out.print(render_text(f"Nothing differs between {', '.join(labels[:-1])} and {labels[-1]}."))
    elif comparison.notes:
        out.line()


def _build_comparison_table(
    sections: list["DiffSection"], labels: list[str], side_indexes: list[int], show_all: bool
) -> "Table":
    from rich.padding import Padding

    from registry.terminal.output import build_table, render_text

    grid = build_table(["", *(labels[index] for index in side_indexes)], [])
    for section in sections:
        if grid.rows:
            grid.add_row()
        grid.add_row(render_text(section.title, "bold"))
        for row in section.rows:
            if row.differs or show_all:
                cells = (render_text(row.texts[index], _get_cell_style(row, index)) for index in side_indexes)
                grid.add_row(Padding.indent(render_text(row.name, "none"), 2), *cells)
        if hidden_count := section.differing_count - sum(row.differs for row in section.rows):
            grid.add_row(Padding.indent(render_text(f"{hidden_count:,} more (--all)", "dim"), 2))
    return grid


def _get_cell_style(row: "DiffRow", side_index: int) -> str:
    """Return the Rich style of the cell in `row` for the compared job or version at `side_index`.

    The style is dim if all the row's values are equal. Otherwise it is red if the cell equals the row's first
    cell, and green if not.
    """
    return "dim" if not row.differs else "red" if row.texts[side_index] == row.texts[0] else "green"


def _print_patch(out: "Console", patch: "Patch", show_all: bool) -> None:
    from registry.terminal.output import render_text

    out.line()
    for sign, label in (("---", patch.before), ("+++", patch.after)):
        out.print(render_text(f"{sign} {patch.path} in {label}", "bold"), soft_wrap=True)
    lines = patch.lines if show_all else patch.lines[:_MAX_PATCH_LINES]
    for line in lines:
        out.print(render_text(line, _LINE_STYLES.get(line[0], "none")), soft_wrap=True)
    if hidden_count := len(patch.lines) - len(lines):
        out.print(render_text(f"{hidden_count:,} more lines (--all)", "dim"))
    if patch.note:
        out.print(render_text(patch.note, "dim"))
