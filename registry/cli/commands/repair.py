"""The command `sealbook repair`, which restores lost or damaged stored files."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from registry.cli.commands.reproduce import Device, Threads, print_progress_note
from registry.cli.options import FormatOption, OptionalStudyArgument, open_registry
from registry.display import format_count
from registry.studies.arguments import find_study
from registry.terminal.output_format import OutputFormat

if TYPE_CHECKING:
    from registry.maintenance.repair.missing_files import MissingFile
    from registry.maintenance.repair.repair import RepairReport
    from registry.model.row_set import RowSet

_MAX_LISTED_FILES, _MAX_LISTED_NAMES = 20, 8


def repair_stored_files(
    context: typer.Context,
    study: OptionalStudyArgument = None,
    from_: Annotated[
        list[str] | None,
        typer.Option("--from", metavar="ARCHIVE_OR_STORE", help="Where to look for copies. Repeatable."),
    ] = None,
    weights: Annotated[
        str | None,
        typer.Option(metavar="STUDY", help="Also restore the checkpoints that `gc --weights` removed."),
    ] = None,
    rerun: Annotated[
        bool, typer.Option("--rerun", help="Also run jobs that are priced or long, or may do harm.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would be done. Stores nothing, and runs no job.")
    ] = False,
    device: Device = None,
    threads: Threads = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Restore lost or damaged stored files. If any stays lost, list what depends on it and exit with 1.

    A replacement must have the file's recorded hash, so no result and no standing changes.

    Example: sealbook repair --from backup.zip
    """
    from registry.maintenance.repair.repair import RepairRequest, repair_store
    from registry.maintenance.rerun.rerun_process import RerunOptions
    from registry.terminal.output import print_rows

    registry = open_registry(context)
    study_name, weights_study = (
        None if name is None else find_study(registry, name).plain for name in (study, weights)
    )
    request = RepairRequest(
        RerunOptions(print_progress_note, device, threads),
        study_name,
        from_ or (),
        weights_study,
        rerun,
        dry_run,
    )
    repair_result = repair_store(registry, request)
    if output_format is OutputFormat.table:
        _print_repair_result(repair_result, dry_run)
    else:
        print_rows(_build_repair_rows(repair_result, dry_run), output_format)
    raise typer.Exit(int(bool(repair_result.lost)))


def _print_repair_result(repair_result: "RepairReport", dry_run: bool) -> None:
    from registry.terminal.output import create_console, render_text

    def print_line(message: str, style: str = "") -> None:
        out.print(render_text(message, style), soft_wrap=True)

    out, verb = create_console(), "Would restore" if dry_run else "Restored"
    for prefix, files in (
        (verb, repair_result.restored),
        ("Would try to restore", repair_result.to_try),
    ):
        if files[_MAX_LISTED_FILES:]:
            print_line(f"{prefix} {len(files):,} files: {_format_kind_counts(files)}.")
        else:
            for file in files:
                print_line(f"{prefix} {file.description} from {file.restored_from or file.would_try}.")
    for file, dependants in repair_result.lost[:_MAX_LISTED_FILES]:
        print_line(
            f"Not restored: {file.description}, which is {file.state} ({file.sha256}).",
            "red",
        )
        for obstacle in dict.fromkeys(file.obstacles):
            print_line("  " + obstacle.replace("\n", "\n  "))
        for kind, names in vars(dependants).items():
            if names:
                print_line(f"  {kind.capitalize()} that rest on it: {_format_name_list(names)}")
    if (
        max(len(repair_result.restored), len(repair_result.to_try), len(repair_result.lost))
        > _MAX_LISTED_FILES
    ):
        print_line("--format csv lists every file.")
    counts = {
        "found" if dry_run else "restored": len(repair_result.restored),
        "to try": len(repair_result.to_try),
        "lost": len(repair_result.lost),
    }
    summary = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items() if count)
    checked = f"Checked {format_count(repair_result.checked_count, 'stored file')}"
    print_line(
        f"{checked}: {summary or 'none is lost or damaged'}.",
        "bold red" if repair_result.lost else "bold green",
    )
    if repair_result.lost:
        print_line("An archive or a backup of the store may have a copy: sealbook repair --from PATH")
    if any("weights" in file.content_kinds for file, _ in repair_result.lost):
        print_line(
            "To go on without a checkpoint, change its stage so that it runs again. Once the study has "
            "finished, `sealbook gc --weights STUDY --with-lost` gives up all its checkpoints on the record."
        )


def _format_kind_counts(missing_files: Sequence["MissingFile"]) -> str:
    counts = Counter(min(missing_file.content_kinds) for missing_file in missing_files)
    return ", ".join(f"{kind} ({count:,})" for kind, count in counts.most_common())


def _format_name_list(names: Sequence[object]) -> str:
    suffix = f" and {len(names) - _MAX_LISTED_NAMES:,} more" if names[_MAX_LISTED_NAMES:] else ""
    return ", ".join(map(str, names[:_MAX_LISTED_NAMES])) + suffix


def _build_repair_rows(repair_result: "RepairReport", dry_run: bool) -> "RowSet":
    from registry.model.row_set import RowSet

    def build_row(file: "MissingFile", outcome: str, *lists: Sequence[object]) -> tuple[object, ...]:
        source = file.restored_from or file.would_try
        failure_reason = None if source else " ".join(dict.fromkeys(file.obstacles))
        joined = [", ".join(map(str, names)) or None for names in lists or [()] * 3]
        return (
            file.sha256,
            min(file.content_kinds),
            file.description,
            file.state,
            outcome,
            source,
            failure_reason,
            *joined,
        )

    rows = [build_row(file, "found" if dry_run else "restored") for file in repair_result.restored]
    rows += [build_row(file, "to try") for file in repair_result.to_try]
    rows += [
        build_row(file, "lost", dependants.studies, dependants.jobs, dependants.results)
        for file, dependants in repair_result.lost
    ]
    columns = ["sha256", "holds", "what", "was", "outcome", "from", "why", "studies", "jobs", "results"]
    return RowSet(columns, rows)
