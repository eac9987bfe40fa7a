"""The command `sealbook audit`, which verifies the integrity of a registry's rows and stored files."""

from typing import Annotated

import typer

from registry.cli.options import FormatOption, OptionalStudyArgument, open_registry
from registry.studies.arguments import find_study, parse_hash_prefix
from registry.terminal.output_format import OutputFormat


def print_audit(
    context: typer.Context,
    study: OptionalStudyArgument = None,
    head: Annotated[
        str | None,
        typer.Option(metavar="HASH", help="A ledger head kept elsewhere, which must still be there."),
    ] = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Verify the stored rows and files, and print the ledger's latest hash. Exits with 1 on any damage.

    Example: sealbook audit layerdrop-digits
    """
    from registry.audit.audit import run_audit
    from registry.model.row_set import RowSet
    from registry.terminal.audit_summary import render_audit_summary
    from registry.terminal.output import create_console, print_rows

    head = parse_hash_prefix("--head", head, "a ledger head")
    registry = open_registry(context)
    name = find_study(registry, study).plain if study else None
    audit_result = run_audit(registry, name, head=head)
    if output_format is OutputFormat.table:
        create_console().print(render_audit_summary(registry, audit_result, name, with_advice=True))
    else:
        rows: list[tuple[object, ...]] = []
        remarks = " ".join(audit_result.remarks) or None
        for check in audit_result.checks:
            problem_rows: list[tuple[object, ...]] = [
                (False, problem.message, ", ".join(audit_result.affected.get(problem, ())))
                for problem in check.problems
            ]
            for finding in problem_rows or [(True, None, None)]:
                rows.append((check.name, check.count, *finding, check.skipped, audit_result.head, remarks))
        columns = ["check", "checked", "ok", "problem", "results", "skipped", "head", "remarks"]
        print_rows(RowSet(columns, rows), output_format)
    raise typer.Exit(int(bool(audit_result.problems)))
