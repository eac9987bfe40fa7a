"""Options and arguments that several commands share."""

from typing import TYPE_CHECKING, Annotated

import typer

from registry.errors import InputError
from registry.log import get_logger
from registry.terminal.output_format import OutputFormat

if TYPE_CHECKING:
    from registry.db.engine.location import DatabaseLocation
    from registry.handle import Registry

logger = get_logger(__name__)


_STUDY_HELP = "A built-in or registered name, or the path of a .py file, a .toml protocol or its directory."

FormatOption = Annotated[
    OutputFormat, typer.Option("--format", metavar="FORMAT", case_sensitive=False, help="table, csv or json.")
]
StudyArgument = Annotated[str, typer.Argument(metavar="STUDY", help=_STUDY_HELP, show_default=False)]
OptionalStudyArgument = Annotated[
    str | None, typer.Argument(metavar="STUDY", help="Default: every study.", show_default=False)
]


def parse_row_id(raw_value: str, description: str) -> int:
    """Parse `raw_value`, such as "12" or "#12", as the ID of a job or a result.

    Args:
        description: The kind of ID and where to find one, for the error message.

    Raises:
        InputError: `raw_value` is not a non-negative integer of at most 30 digits.
    """
    if not (digits := raw_value.strip().removeprefix("#")).isdecimal() or len(digits) > 30:
        raise InputError(f'"{raw_value:.40}" is not {description}.')
    return int(digits)


def get_database_location(context: typer.Context) -> "DatabaseLocation":
    """Return the database location that the `--db` option selects, or the default location."""
    from registry.db.engine.location import resolve_database_location

    database_location = resolve_database_location(context.obj)
    logger.debug("Using the database %s", database_location)
    return database_location


def open_registry(context: typer.Context) -> "Registry":
    """Open and return the existing registry that `--db` selects. It is closed when the command ends."""
    from registry.handle import Registry

    registry = Registry.open(get_database_location(context))
    context.call_on_close(registry.db.close)
    return registry
