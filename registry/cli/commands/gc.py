"""The command `sealbook gc`, which deletes the stored files that are no longer needed."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from registry.cli.options import open_registry
from registry.display import format_count
from registry.studies.arguments import find_study, parse_hash_prefix

if TYPE_CHECKING:
    from registry.maintenance.gc.collect import GcResult


def free_disk_space(
    context: typer.Context,
    weights: Annotated[
        str | None,
        typer.Option(metavar="STUDY", help="Also give up this finished study's checkpoints, on the record."),
    ] = None,
    with_lost: Annotated[
        bool, typer.Option("--with-lost", help="With --weights: also give up those that are lost for good.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would go, and write nothing.")
    ] = False,
    disown: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID",
            help="Remove the files of a registry or an event that a refusal named. Repeat it for several.",
        ),
    ] = None,
) -> None:
    """Free disk: remove the stored files that nothing needs. It is safe beside running jobs.

    Example: sealbook gc --weights layerdrop-digits --dry-run
    """
    from registry.errors import InputError
    from registry.maintenance.gc.collect import collect_garbage
    from registry.terminal.output import create_console, render_text

    try:
        disowned_ids = [str(parse_hash_prefix("--disown", raw_id, "")) for raw_id in disown or ()]
    except InputError:
        raise InputError("--disown takes an ID as `sealbook gc` prints it when it refuses.") from None
    if with_lost and weights is None:
        raise InputError("--with-lost needs --weights STUDY, the study whose checkpoints are lost.")
    registry = open_registry(context)
    study = None if weights is None else find_study(registry, weights)
    gc_result = collect_garbage(registry, study, disowned_ids, dry_run=dry_run, with_lost=with_lost)
    create_console().print(
        render_text("\n".join(_format_gc_summary(gc_result, study.plain if study else None, dry_run))),
        soft_wrap=True,
    )


def _format_gc_summary(gc_result: "GcResult", study: str | None, dry_run: bool) -> Iterator[str]:
    from registry.maintenance.gc.collect import GarbageKind

    if sizes := [size for kind_sizes in gc_result.removed_sizes.values() for size in kind_sizes]:
        yield f"{'Would remove' if dry_run else 'Removed'} {_format_file_count_and_size(sizes)}:"
        yield from (
            f"  {kind}: {_format_file_count_and_size(kind_sizes)}"
            for kind, kind_sizes in gc_result.removed_sizes.items()
            if kind_sizes
        )
    else:
        yield "There is nothing to remove."
    retained_sizes: dict[str, Collection[int]] = {
        "that running or unfinished work may need": gc_result.in_use_sizes
    }
    if plan := gc_result.deletion_plan:
        retained_sizes |= {
            f"of checkpoints still needed by {', '.join(plan.shared_with)}": plan.shared.values(),
            "of checkpoints that are also stored as something else": plan.other_outputs.values(),
            "from job.file, which --weights never removes": plan.job_file_sizes,
        }
    verb = "Would keep" if dry_run else "Kept"
    yield from (
        f"{verb} {_format_file_count_and_size(sizes)} {reason}."
        for reason, sizes in retained_sizes.items()
        if sizes
    )
    if plan and plan.lost:
        count = format_count(len(plan.lost), "lost checkpoint")
        yield f"{'Would give' if dry_run else 'Gave'} up {count}."
    if gc_result.removed_sizes[GarbageKind.CHECKPOINT]:
        yield (
            f"The ledger {'would record' if dry_run else 'records'} it. `sealbook repair --weights {study}` "
            "brings the weights back only from a copy, or if their jobs give the same bytes again."
        )


def _format_file_count_and_size(sizes: Collection[int]) -> str:
    from rich.filesize import decimal

    total = sum(sizes)
    rounded = f"{decimal(total)}; " if total >= 1e6 else ""
    return f"{format_count(len(sizes), 'file')} ({rounded}{format_count(total, 'byte')})"
