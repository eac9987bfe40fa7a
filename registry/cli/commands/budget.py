"""The `sealbook budget` commands, which set spending limits, record billed totals and show spending."""

from typing import Annotated

import typer

from registry.cli.options import FormatOption, get_database_location, open_registry
from registry.cli.verbose import VerboseGroup
from registry.model.money import format_dollars, parse_dollars
from registry.terminal.output_format import OutputFormat

app = typer.Typer(
    cls=VerboseGroup,
    help="Set budgets, record meter readings, and show what was spent.",
    no_args_is_help=True,
)

BudgetNameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The budget.", show_default=False)]

_DOLLAR_FIELDS = ("cap", "guard", "reserved", "metered", "meter_change", "hourly")
_NUMBER_FIELDS = ("allowance", "reservations", "live_attempts")


@app.command("set")
def set_budget(
    context: typer.Context,
    name: BudgetNameArgument,
    cap: Annotated[str | None, typer.Option(metavar="DOLLARS", help="The most that may be spent.")] = None,
    guard: Annotated[
        str | None, typer.Option(metavar="DOLLARS", help="Where work stops. Default: the cap.")
    ] = None,
    hourly: Annotated[str | None, typer.Option(metavar="DOLLARS", help="The price of a device-hour.")] = None,
    allowance: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Billed start-up time per attempt. Default: 0.")
    ] = None,
) -> None:
    """Create a budget, or change its limits and prices. Money that jobs have reserved stays reserved.

    Example: sealbook budget set cloud --cap 30 --guard 24 --hourly 2.257056 --allowance 130
    """
    from registry.attempts import budgets
    from registry.db.attempts.budgets import record_budget_settings
    from registry.handle import Registry

    raw_amounts = {"cap": cap, "guard": guard, "hourly": hourly}
    amounts = {
        key: None if value is None else parse_dollars(f"--{key}", value) for key, value in raw_amounts.items()
    }
    if Registry.find(database_location := get_database_location(context)) is None:
        # Validate the terms first, so that invalid ones do not leave a new, empty registry.
        budgets.build_updated_budget(None, name, allowance=allowance, **amounts)
    registry = Registry.open_or_create(database_location)
    context.call_on_close(registry.db.close)
    with registry.db.write() as connection:
        record_budget_settings(
            connection, budgets.build_updated_budget(connection, name, allowance=allowance, **amounts)
        )
    print_budget_statements(context, name)


@app.command("meter")
def record_budget_meter(
    context: typer.Context,
    name: BudgetNameArgument,
    total: Annotated[str, typer.Argument(metavar="TOTAL", help="Dollars so far.", show_default=False)],
) -> None:
    """Record the total that the cloud provider has billed. The budget's jobs stop once it reaches --guard.

    Example: sealbook budget meter cloud 4.07871
    """
    from registry.attempts import budgets

    amount, registry = parse_dollars("TOTAL", total), open_registry(context)
    registry.db.location.require_local_disk()
    with registry.db.write() as connection:
        budgets.record_metered_total(connection, name, amount)
    print_budget_statements(context, name)


@app.command("show")
def print_budget_statements(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Default: every budget.")] = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Show each budget's limits, the dollars reserved and billed, and the attempts that are still running.

    Example: sealbook budget show
    """
    from registry.model.row_set import RowSet
    from registry.terminal.output import build_table, create_console, print_rows
    from registry.views.spend import load_budget_usage_report

    budget_statement = load_budget_usage_report(open_registry(context), name)
    if output_format is not OutputFormat.table:
        print_rows(
            RowSet.from_objects(budget_statement.receipts, ["budget", *_DOLLAR_FIELDS, *_NUMBER_FIELDS]),
            output_format,
        )
        return
    stdout = create_console()
    for receipt in budget_statement.receipts:
        values = vars(receipt)
        lines = [(key, format_dollars(values[key])) for key in _DOLLAR_FIELDS]
        lines += [(key, None if values[key] is None else f"{values[key]:g}") for key in _NUMBER_FIELDS]
        stdout.print(
            build_table(
                ["budget", receipt.budget], [(key.replace("_", " "), formatted) for key, formatted in lines]
            )
        )
        stdout.print()
    live_attempts = RowSet.from_objects(
        budget_statement.running_attempts,
        ["budget", "study", "stage", "job_id", "host", "device", "started_at"],
    )
    stdout.print(
        build_table(live_attempts.columns, live_attempts.rows, "Still live")
        if budget_statement.running_attempts
        else "No attempt is live."
    )
