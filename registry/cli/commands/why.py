"""The commands `sealbook why`, which traces a result's provenance, and `source`, which prints stored code."""

import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from registry.cli.options import FormatOption, open_registry, parse_row_id
from registry.display import format_estimate, format_interval, format_labels
from registry.errors import InputError
from registry.studies.arguments import find_study
from registry.terminal.output_format import OutputFormat

if TYPE_CHECKING:
    from rich.tree import Tree

    from registry.audit.lineage import Lineage
    from registry.views.claims import ClaimView

_MAX_LISTED_JOBS = 3


def show_lineage(
    context: typer.Context,
    result_id: Annotated[
        str, typer.Argument(metavar="RESULT_ID", help="As `results` shows it.", show_default=False)
    ],
    study: Annotated[
        str | None, typer.Option("--study", metavar="STUDY", help="Where several studies share the result.")
    ] = None,
    show_all: Annotated[bool, typer.Option("--all", help="Every job and file, with whole hashes.")] = False,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Trace a result or a claim back to its jobs, source, data and cost.

    Example: sealbook why 1
    """
    from registry.audit.lineage import trace_lineage
    from registry.model.row_set import RowSet
    from registry.terminal.output import create_console, print_rows
    from registry.views.claims import list_claim_views

    parsed_result_id = parse_row_id(result_id, "a result ID. `sealbook results STUDY` shows them under #")
    registry = open_registry(context)
    name = find_study(registry, study).study if study else None
    with registry.db.read() as connection:
        lineage = trace_lineage(connection, parsed_result_id, name)
    if output_format is OutputFormat.table:
        version_name = find_study(registry, lineage.appearances[0].study)
        claims = registry.db.read_with_retry(lambda connection: list_claim_views(connection, version_name))
        claim = next((claim for claim in claims if claim.row.result_id == parsed_result_id), None)
        create_console().print(_build_lineage_tree(lineage, claim, show_all))
        return
    columns = ["function", "params", "source_sha256", "status", "host", "device", "seconds"]
    rows = [
        (
            job_id,
            *(getattr(ancestor.job, column) for column in columns),
            json.dumps(dict(ancestor.splits)),
            json.dumps(ancestor.inputs),
        )
        for job_id, ancestor in sorted(lineage.jobs.items(), reverse=True)
    ]
    print_rows(RowSet(["job_id", *columns, "splits", "inputs"], rows), output_format)


def print_source_file(
    context: typer.Context,
    sha256: Annotated[
        str,
        typer.Argument(
            metavar="HASH", help="The file's hash from `why`, or a prefix of it.", show_default=False
        ),
    ],
) -> None:
    """Print a stored source file, exactly as it was when a study was registered.

    Example: sealbook source 3f6c1a9b02de > train_as_frozen.py
    """
    from registry.db.studies.sources import find_source_files_by_prefix

    registry, prefix = open_registry(context), sha256.strip().lower()
    with registry.db.read() as connection:
        matching_hashes = find_source_files_by_prefix(connection, prefix)
    if len(matching_hashes) != 1:
        raise InputError(
            f'{len(matching_hashes)} source files have a hash that starts "{prefix}". See the view `sources`.'
        )
    sys.stdout.buffer.write(registry.store.get(matching_hashes[0]))


def _build_lineage_tree(lineage: "Lineage", claim: "ClaimView | None", show_all: bool) -> "Tree":
    from rich.tree import Tree

    from registry.model.money import format_micro_dollars
    from registry.terminal.output import render_text

    result, version = lineage.appearances[0], lineage.version
    estimate = format_estimate(result.estimate, result.low, result.high, extra_digits=1)
    interval = format_interval(result.low, result.high, result.estimate)
    heading = (f"#{result.result_id}", result.name, *format_labels(result.labels), "=", estimate)
    root = Tree(render_text(" ".join(filter(None, (*heading, interval))), "bold"))
    if claim:
        root.add(render_text(f"a claim, computed by the registry: {claim.row.verdict}"))
        root.add(
            render_text(
                " ".join(
                    filter(None, (claim.declaration.says and f'"{claim.declaration.says}"', claim.sentence))
                )
            )
        )
    if result.low is not None:
        qualifier = "" if result.interval_over == "seeds and examples" else " only"
        root.add(render_text(f"the interval covers {result.interval_over}{qualifier}"))
    root.add(render_text(f"by seed: {result.by_seed}"))
    _add_standing_nodes(root, lineage)
    events = {"registered": version.registered_at, "frozen": version.frozen_at, "opened": version.opened_at}
    root.add(
        render_text(
            ", ".join(f"{event_name} {timestamp}" for event_name, timestamp in events.items() if timestamp)
        )
    )
    dirty = " (dirty)" if version.git_dirty else ""
    git = f", git {version.git_commit[:12]}{dirty}" if version.git_commit else ""
    manifest = f", manifest {version.freeze_sha256[:12]}" if version.freeze_sha256 else ""
    root.add(render_text(f"protocol {version.protocol_sha256[:12]}{manifest}{git}"))
    seen: set[object] = set()
    roots = list(lineage.roots.items())
    for job_id, stage in roots if show_all else roots[:_MAX_LISTED_JOBS]:
        _add_job_node(root, lineage, stage, job_id, [], seen, show_all)
    if roots[_MAX_LISTED_JOBS:] and not show_all:
        root.add(
            render_text(
                f"{len(roots) - _MAX_LISTED_JOBS} more jobs recorded its scores (--all lists them)", "dim"
            )
        )
    reserved_text = ", ".join(
        f'{format_micro_dollars(micros)} of "{name}"' for name, micros in lineage.reserved.items()
    )
    root.add(
        render_text(f"cost: {len(lineage.jobs)} jobs, {lineage.attempts} attempts, reserving {reserved_text}")
    )
    return root


def _add_standing_nodes(root: "Tree", lineage: "Lineage") -> None:
    """Add nodes that show a result's standing to the Rich tree `root`.

    One node is added for each study version that includes the result. The children of a node are the warnings
    about the result, and advice on them. Identical advice appears only once in the tree.

    Args:
        lineage: The provenance of the result, which lists those study versions.
    """
    from registry.terminal.output import STYLES_BY_VALUE, render_text

    added_advice = set()
    for row in lineage.appearances:
        reasons = f": {row.reasons}" if row.reasons else ""
        node = root.add(
            render_text(
                f"{row.standing} in {row.study} (v{row.version}){reasons}", STYLES_BY_VALUE[row.standing]
            )
        )
        for caveat in lineage.caveats[row.study]:
            parent = node if caveat.is_reason else node.add(render_text(f"remark: {caveat.text}"))
            if (advice := caveat.format_advice(row.study)) not in added_advice:
                added_advice.add(advice)
                parent.add(render_text(advice, "dim"))


def _add_job_node(
    parent: "Tree",
    lineage: "Lineage",
    stage: str,
    job_id: int,
    reads: list[str],
    seen: set[object],
    show_all: bool,
) -> None:
    """Add a node for job `job_id` to the provenance tree of a result, as a child of `parent`.

    The new node lists the job's data splits and source code and, recursively, the jobs that it depends on.

    Args:
        lineage: The provenance of the result, which includes this job.
        stage: The name of this job's stage.
        reads: The names of the outputs of this job that the dependent job, shown by `parent`, read.
        seen: The job IDs and source hashes that the tree already shows. Their details are not repeated. This
            call adds to the set.
        show_all: Whether to list every input job and source file, with full hashes.
    """
    from registry.model.job_graph import format_job_label
    from registry.terminal.output import render_text

    ancestor, hash_length = lineage.jobs[job_id], 64 if show_all else 12
    job = ancestor.job
    label = f"{format_job_label(stage, json.loads(job.params))} (job {job_id}, {job.status})"
    node = parent.add(render_text(label + ", above" * (job_id in seen), "cyan"))
    if reads:
        node.add(
            render_text(
                f"read from it: {', '.join(reads if show_all else reads[:6] + ['...'] * bool(reads[6:]))}"
            )
        )
    if job_id in seen:
        return
    seen.add(job_id)
    engine = f", engine {job.engine}" if job.engine else ""
    node.add(render_text(f"{job.seconds:.1f} s on {job.host}, {job.device} ({job.hardware}){engine}", "dim"))
    for name, digest in ancestor.splits:
        node.add(render_text(f'data: split "{name}" {digest[:hash_length]}'))
    source_node = node.add(render_text(f"source: {job.function} {job.source_sha256[:hash_length]}"))
    if job.source_sha256 not in seen:
        seen.add(job.source_sha256)
        files = sorted(lineage.sources[job.source_sha256].items())
        for path, digest in files if show_all or len(files) <= _MAX_LISTED_JOBS else ():
            source_node.add(render_text(f"{path} {digest[:hash_length]}", "dim"))
    for input_stage, inputs in ancestor.inputs.items():
        visible_inputs = inputs if show_all or len(inputs) <= _MAX_LISTED_JOBS else inputs[:1]
        for input_id in visible_inputs:
            _add_job_node(
                node, lineage, input_stage, input_id, ancestor.reads.get(input_id, []), seen, show_all
            )
        if len(inputs) > len(visible_inputs):
            node.add(
                render_text(
                    f"{len(inputs) - len(visible_inputs)} more jobs of {input_stage} (--all lists them)",
                    "dim",
                )
            )
