"""The option `--verbose`, which prints Sealbook's log to standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from registry.display import escape_control_characters
from registry.log import ROOT_LOGGER_NAME, get_logger
from registry.release import RELEASE

logger = get_logger(__name__)

_ENABLED_KEY = "sealbook.verbose"


class _StderrHandler(logging.Handler):
    """A handler that prints records as plain text to the current `sys.stderr`.

    `logging.StreamHandler` keeps its first stream, and so would write over Rich's progress bars, which
    replace `sys.stderr` while they are displayed.
    """

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(escape_control_characters(self.format(record)) + "\n")
        except Exception:
            self.handleError(record)


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Send every record of the logger `sealbook` to standard error for the duration of the block."""
    sealbook_logger, handler = logging.getLogger(ROOT_LOGGER_NAME), _StderrHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
    previous_level, previous_propagate = sealbook_logger.level, sealbook_logger.propagate
    sealbook_logger.addHandler(handler)
    sealbook_logger.setLevel(logging.DEBUG)
    sealbook_logger.propagate = False  # a root handler that a study's code adds would repeat each record
    try:
        yield
    finally:
        sealbook_logger.removeHandler(handler)
        sealbook_logger.setLevel(previous_level)
        sealbook_logger.propagate = previous_propagate


def _enable_logging(context: typer.Context, is_requested: bool) -> None:
    """Handle `--verbose`: if `is_requested`, send Sealbook's log to standard error until the command ends.

    Logging is enabled only once, even if the option is passed several times.
    """
    if is_requested and not context.meta.get(_ENABLED_KEY):
        context.meta[_ENABLED_KEY] = True
        context.find_root().with_resource(_log_to_stderr())
        logger.debug("Sealbook %s on Python %s", RELEASE, sys.version.split()[0])


VerboseOption = Annotated[
    bool,
    typer.Option(
        "--verbose",
        "-v",
        callback=_enable_logging,
        expose_value=False,
        help="Print a debug log to standard error. It can go before or after the command.",
    ),
]


class VerboseGroup(TyperGroup):
    """A command group whose subcommands also accept the root command's `--verbose` option."""

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        """Return the subcommand `cmd_name` with `--verbose` among its options, or None if there is none."""
        command = super().get_command(ctx, cmd_name)
        (option,) = (param for param in ctx.find_root().command.params if param.name == "verbose")
        if command is not None and option not in command.params:
            command.params.append(option)
        return command
