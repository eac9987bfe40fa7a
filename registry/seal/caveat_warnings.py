"""Warns about the caveats that held-out results would get, while the user can still avoid them.

A caveat is a qualification that is shown with a result, such as leakage from the training data.
"""

from collections.abc import Collection, Iterator, Sequence

from sqlalchemy import Connection

from registry.db.attempts.attempt_history import list_development_file_reads, list_ended_attempts
from registry.db.attempts.traces import get_attempt_traces, list_attempt_writes
from registry.errors import CheckError
from registry.handle import Registry
from registry.model.caveats import (
    SEPARATOR,
    Caveat,
    Remark,
    format_truncated_list,
    parse_reason_text,
    quote_names,
)
from registry.model.project import Project, ReadKind
from registry.model.protocol import Protocol
from registry.model.version import Version
from registry.project.tracing import CLOCK_TOLERANCE_SECONDS, NATIVE_WRITE_SUFFIXES
from registry.seal import opening, project_snapshots
from registry.seal.caveats import at_opening

# Reports and logs, which a later job is unlikely to read as data.
_REPORT_SUFFIXES = (".html", ".log", ".md", ".out", ".pdf", ".png", ".svg")


def format_opening_warning(registry: Registry, connection: Connection, version: Version) -> str | None:
    """Return a warning about the problems, such as leakage, that opening `version` now would record.

    Return None if there are none, or if the stored files needed to compare the splits are unreadable.
    """
    try:
        caveats = opening.predict_caveats(registry, connection, version)
        return "\n".join(describe_expected_caveats(caveats, version.study)) or None
    except CheckError:  # the example digests are damaged or missing, which the opening will report
        return None


def format_seen_before_warning(protocol: Protocol) -> str | None:
    """Return a warning if `protocol` declares that its held-out data was used before, or else None.

    The declaration is the key `data.seen_before`, and makes the held-out results exploratory.
    """
    caveats = parse_reason_text(at_opening.add_seen_before_reason(None, protocol))
    return "\n".join(describe_expected_caveats(caveats, protocol.name)) or None


def describe_expected_caveats(caveats: Sequence[Caveat], study: str) -> Iterator[str]:
    """Yield warning lines, with advice, about the `caveats` that new held-out results of `study` will get.

    A caveat is a qualification of a result, such as leakage from the training data. Caveats that make the
    results exploratory come first, followed by those that are only informational.
    """
    if reasons := [caveat for caveat in caveats if caveat.is_reason]:
        reasons_text = SEPARATOR.join(reason.text for reason in reasons)
        # A `seen_before` declaration may already end in a full stop.
        yield f"New held-out results will be exploratory: {reasons_text.removesuffix('.')}."
        yield from dict.fromkeys(f"  {reason.format_advice(study)}" for reason in reasons)
    for remark in (caveat for caveat in caveats if not caveat.is_reason):
        yield f"New held-out results will carry a remark: {remark.text}.\n  {remark.format_advice(study)}"


def iter_read_warnings(connection: Connection, study: str, job_ids: Collection[int]) -> Iterator[str]:
    """Yield warnings about problematic file reads by `job_ids`, which are jobs without held-out data.

    One warning covers files that the study's data loader also reads, which may contain held-out examples.
    Another covers files that an earlier attempt generated from inputs that have since changed.
    """
    if reads := list_development_file_reads(connection, job_ids, ReadKind.DATA):
        stages, files = quote_names(read.stage for read in reads), sorted({read.path for read in reads})
        yield _format_caveat_warning(Caveat.from_facts(Remark.DATA_FILE, stages=stages, files=files), study)
    if reads := list_development_file_reads(connection, job_ids, ReadKind.OUTDATED):
        yield _format_caveat_warning(
            Caveat.from_facts(Remark.OUTDATED, files=sorted({read.path for read in reads})), study
        )


def iter_rehearsal_warnings(
    connection: Connection, version: Version, project: Project, job_ids: Collection[int]
) -> Iterator[str]:
    """Yield a warning if the rehearsal jobs `job_ids` left files that held-out jobs could read as a cache."""
    attempts = [attempt.id for attempt in list_ended_attempts(connection, job_ids)]
    traces = get_attempt_traces(connection, attempts).values()
    written = {write.path for write in list_attempt_writes(connection, attempts)}
    leftover_files = [
        name
        for name, status in project_snapshots.list_snapshot_files(version, project).files.items()
        if (name in written and not name.endswith(_REPORT_SUFFIXES))
        or (
            name.endswith(NATIVE_WRITE_SUFFIXES)
            and any(
                trace.began - CLOCK_TOLERANCE_SECONDS <= status.st_mtime <= trace.ended for trace in traces
            )
        )
    ]
    if leftover_files:
        yield (
            f"Warning: the rehearsal left {format_truncated_list(sorted(leftover_files))}.\n"
            "  If that is a cache, delete it before the opening, or the evaluation may read it in place of "
            "held-out data."
        )


def _format_caveat_warning(caveat: Caveat, study: str) -> str:
    return f"Warning: {caveat.text}.\n  {caveat.format_advice(study)}"
