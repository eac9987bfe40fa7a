"""Assembles the commands into one Typer app, and converts errors to messages and exit codes."""

import gc
import os
import sys
from collections.abc import Callable, Mapping
from typing import Annotated

import typer

from registry import progress
from registry.cli.commands import (
    archive,
    audit,
    budget,
    debug,
    diff,
    exports,
    get,
    logs,
    note,
    overlap,
    repair,
    report,
    reproduce,
    results,
    run,
    runs,
    setup,
    sql,
    status,
    ui,
    why,
)
from registry.cli.commands import gc as gc_command
from registry.cli.signals import SignalInterrupt, install_signal_handlers
from registry.cli.verbose import VerboseGroup, VerboseOption
from registry.errors import SealbookError
from registry.release import RELEASE

app = typer.Typer(
    name="sealbook",
    cls=VerboseGroup,
    help="An experiment registry in which choices are frozen before held-out data can be opened.",
    epilog="Exit codes: 0 done, 1 a job or check failed, 2 bad usage or input, 3 refused by a guard.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Typer's tracebacks print local variables, which may hold passwords
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"sealbook {RELEASE}")
        raise typer.Exit


@app.callback()
def _store_global_options(
    context: typer.Context,
    db: Annotated[
        str | None,
        typer.Option(
            metavar="PATH_OR_URL",
            help="A SQLite file or postgresql:// URL. Default: SEALBOOK_DB, or the nearest .sealbook/.",
        ),
    ] = None,
    verbose: VerboseOption = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    context.obj = db


def _add_commands(panel: str, commands: Mapping[str, Callable[..., None]]) -> None:
    """Register each function in `commands` under its key, in the help panel `panel`."""
    for name, command in commands.items():
        app.command(name, rich_help_panel=panel)(command)


run.add_run_commands(app, "Run")
_add_commands("Run", {"new": setup.create_starter_study, "debug": debug.debug_stage})
_add_commands(
    "Look",
    {
        "studies": status.print_studies,
        "status": status.print_status,
        "runs": runs.print_runs,
        "diff": diff.show_diff,
        "logs": logs.show_logs,
        "note": note.add_or_list_notes,
        "results": results.show_results,
        "sql": sql.run_sql_query,
        "ui": ui.serve_web_app,
    },
)
_add_commands(
    "Share",
    {
        "report": report.write_report,
        "get": get.copy_job_output,
        "examples": exports.write_examples_table,
        "mirror": exports.mirror_study,
    },
)
_add_commands(
    "Verify",
    {
        "audit": audit.print_audit,
        "why": why.show_lineage,
        "source": why.print_source_file,
        "overlap": overlap.show_held_out_overlap,
        "reproduce": reproduce.reproduce_and_compare_job,
    },
)
_add_commands(
    "Manage",
    {
        "upgrade": setup.upgrade_registry,
        "repair": repair.repair_stored_files,
        "gc": gc_command.free_disk_space,
        "export": archive.export_registry,
        "import": archive.import_registry,
    },
)
app.add_typer(budget.app, name="budget", rich_help_panel="Manage")


def main() -> None:
    """Run the `sealbook` command with the arguments in `sys.argv`, and exit with its exit code."""
    install_signal_handlers()
    # Nearly all objects belong to imported modules. With the default threshold the garbage collector would
    # scan them repeatedly during imports, and without `gc.freeze` once more at exit.
    gc.set_threshold(20_000)
    exit_code = run_cli(sys.argv[1:])
    gc.freeze()
    sys.exit(exit_code)


def run_cli(arguments: list[str]) -> int:
    """Run the `sealbook` command with `arguments`, and return its exit code.

    A `SealbookError`, a signal or a recognized disk error is printed as a message. Other exceptions
    propagate.
    """
    from registry.terminal.output import print_error
    from registry.terminal.task_progress import TaskProgressDisplay

    try:
        with progress.attach_listener(TaskProgressDisplay()):
            app(arguments, prog_name="sealbook")
    except SystemExit as system_exit:
        return int(system_exit.code or 0)
    except SealbookError as error:
        print_error(error.heading, str(error))
        return error.exit_code
    except SignalInterrupt as interrupt:
        print_error("Stopped", "nothing finished is lost. Repeat the command to go on.")
        return 128 + int(interrupt.args[0])
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        from registry import disks

        if (cause := disks.diagnose_os_error(error)) is None:
            raise
        print_error(SealbookError.heading, cause)
        return SealbookError.exit_code
    return 0
