"""The command `sealbook sql`, which runs a read-only query on a registry's SQL views."""

from typing import Annotated

import typer

from registry.cli.options import FormatOption, open_registry
from registry.terminal.output_format import OutputFormat


def run_sql_query(
    context: typer.Context,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One SELECT.", show_default=False)],
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Run read-only SQL.

    The views are claims, results, scores, mask_outcomes, class_outcomes, policies, policy_outcomes,
    certificates, certified_risks, timings, metrics, attempt_metrics, trials, checkpoints, artifacts, files,
    jobs, attempts, reads, notes, studies, splits, sources, openings, events and spend.

    Example: sealbook sql "SELECT name, estimate, standing FROM results WHERE study = 'layerdrop-digits'"
    """
    from registry.db.reporting.user_sql import stream_user_query
    from registry.terminal.output import print_rows

    with stream_user_query(open_registry(context).db, query) as row_set:
        print_rows(row_set, output_format)
