"""Saves snapshots of a running job, and resumes a later attempt from the newest one.

A snapshot holds the job's working directory (`Job.workdir`) and the rows that the job has recorded. Nothing
is restored until one of the job's processes first reads `Job.workdir` or `Job.resumed`. That process restores
the snapshot for all of them, under a lock in the attempt's directory.

A resumed stage function runs from its start, so it again records whatever it records before that read. The
snapshot's rows replace those duplicates.

The main process keeps its newest rows only in memory. From that read on, it also copies them to a file, so
that a snapshot taken by a child process can include them. A main process that never reads either property
restores no rows, and records them all again.
"""

import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path

from registry.attempts import resumption
from registry.attempts.lifecycle import LeaseLostError
from registry.attempts.resumption import SnapshotProvenance, SnapshotSlot
from registry.db.attempts.events import get_attempt_state
from registry.display import escape_control_characters
from registry.errors import CheckError
from registry.job import exposure, metric_writer, signals, spool, workdirs
from registry.job.metric_file import list_child_metric_paths
from registry.job.metric_reader import scan_metric_files
from registry.job.running import RunningJob
from registry.model.caveats import format_truncated_list
from registry.project import inherited_reads, tracing
from registry.project.startup import sealbook_journal as journal
from registry.redaction.file_contents import read_redacted_chunks
from registry.store import resume_snapshots
from registry.store.chunks import iter_file_chunks

NO_ATTEMPT = 0  # the attempt ID under `sealbook debug`, which stores nothing
_DECISION_FILE = "resumed"
_MAIN_ROWS, _CHILD_ROWS = resumption.ROW_MEMBERS


def prepare_workdir(job_state: RunningJob) -> Path:
    """Return the running job's private working directory.

    The first call creates it, and restores the files of an earlier attempt if a usable snapshot exists.
    """
    ensure_snapshot_restored(job_state)
    return workdirs.get_workdir(job_state.attempt_path, job_state.job_id)


def ensure_snapshot_restored(job_state: RunningJob) -> bool:
    """Return whether the running job has resumed from a snapshot that an earlier attempt saved.

    The first call restores the newest snapshot, if it is usable. Later calls only return the result.
    """
    if job_state.resumed is None:
        with _lock_state_directory(job_state) as state_directory:
            _initialize_resume_state(job_state, state_directory, may_restore=True)
    return bool(job_state.resumed)


def write_snapshot(job_state: RunningJob) -> None:
    """Save a running job's working directory and recorded rows, so that a later attempt can resume from them.

    The snapshots of the job's earlier attempts are then removed.

    Raises:
        LeaseLostError: The attempt has ended.
        CheckError: The record of the files that the job has read is missing.
    """
    if job_state.attempt_id == NO_ATTEMPT:
        return
    with _lock_state_directory(job_state) as state_directory:
        _initialize_resume_state(job_state, state_directory, may_restore=False)
        slot, _ = _get_snapshot_slots_or_raise(job_state)
        with resume_snapshots.write_snapshot(job_state.registry.store, slot.name) as writer:
            _write_snapshot_members(job_state, state_directory, writer)
        _, earlier_slots = _get_snapshot_slots_or_raise(job_state)
        resumption.remove_snapshots(job_state.registry, earlier_slots)


@contextmanager
def _lock_state_directory(job_state: RunningJob) -> Iterator[Path]:
    spool.require_spool_open(job_state.attempt_path)
    state_directory = workdirs.get_state_directory(job_state.attempt_path, job_state.job_id)
    state_directory.mkdir(exist_ok=True)
    with signals.defer_signal_handlers(), journal.pause_journal(), workdirs.lock_directory(state_directory):
        yield state_directory


def _initialize_resume_state(job_state: RunningJob, state_directory: Path, *, may_restore: bool) -> None:
    """Decide whether a job resumes from a saved snapshot, and store the answer in `job_state.resumed`.

    The first of the job's processes to call this restores the snapshot, and writes the decision to
    `state_directory`. The other processes read the decision from there. If the job resumes, rows that the
    calling process has already recorded are replaced by, or deduplicated against, the snapshot's rows.

    Args:
        may_restore: Whether a snapshot may be restored. It is False when a process saves a snapshot without
            ever having read `Job.resumed` or `Job.workdir`. That process has computed everything from the
            start, so it needs no saved state.
    """
    if job_state.resumed is not None:
        return
    if not (state_directory / _DECISION_FILE).exists():
        if job_state.attempt_id != NO_ATTEMPT:
            project = job_state.order.tracking.project
            workdirs.reserve_stable_workdir(
                job_state.attempt_path, job_state.job_id, job_state.registry.id, project
            )
        _reset_workdir(job_state, state_directory)
        (state_directory / _DECISION_FILE).write_text(
            json.dumps(may_restore and _restore_snapshot(job_state, state_directory))
        )
    is_resumed = bool(json.loads((state_directory / _DECISION_FILE).read_bytes()))
    if job_state.is_main_process:
        if (
            may_restore
            and (state_directory / _MAIN_ROWS).exists()
            and (state_directory / _MAIN_ROWS).stat().st_size
        ):
            job_state.restore_from_spool_entries(spool.read_entries(state_directory / _MAIN_ROWS))
        job_state.start_spooling_to_file(state_directory / _MAIN_ROWS)
    elif is_resumed and may_restore:
        spool.mark_process_resumed(job_state.attempt_path, job_state.job_id)
        metric_writer.drop_repeated_child_metrics(job_state.attempt_path, job_state.job_id)
    job_state.resumed = is_resumed


def _reset_workdir(job_state: RunningJob, state_directory: Path) -> None:
    directory = workdirs.get_workdir(job_state.attempt_path, job_state.job_id)
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    for name in (_MAIN_ROWS, _CHILD_ROWS):
        (state_directory / name).unlink(missing_ok=True)


def _restore_snapshot(job_state: RunningJob, state_directory: Path) -> bool:
    """Restore the newest snapshot saved by an earlier attempt of the job, and return True on success.

    A snapshot is not used if it is damaged, or if a file that the job had read has changed since. The
    messages that this prints never quote the snapshot's content, which may derive from held-out data.

    Args:
        state_directory: The directory into which the snapshot's recorded rows are extracted.
    """
    store, attempt_path = job_state.registry.store, job_state.attempt_path
    slots = resumption.list_snapshot_slots(job_state.registry, job_state.job_id)
    if not (earlier_slots := [slot for slot in reversed(slots) if slot.attempt_id < job_state.attempt_id]):
        return False
    if not (slot := next((slot for slot in earlier_slots if store.has_snapshot(slot.name)), None)):
        _print_notice(job_state, "starts afresh, because no snapshot of an earlier attempt was found")
        return False
    description = f"the snapshot of attempt {slot.attempt_id}"
    try:
        with resume_snapshots.open_snapshot(store, slot.name) as reader:
            provenance = SnapshotProvenance.from_facts(reader.read_metadata())
            reads, changed = provenance.compare_reads_with_project(job_state.order.tracking)
            if changed:
                _print_notice(
                    job_state,
                    f"starts afresh, because {format_truncated_list(changed)} changed after {description}",
                )
                return False
            resumption.pin_referenced_files(job_state.registry, reader)
            _print_notice(job_state, f"is restoring {description}")
            if provenance.exposed:
                exposure.mark_exposed(attempt_path)
            reader.extract_directory(workdirs.get_workdir(attempt_path, job_state.job_id))
            for name in (_MAIN_ROWS, _CHILD_ROWS):
                reader.extract_member(name, state_directory / name)
    except CheckError:
        _reset_workdir(job_state, state_directory)
        _print_notice(job_state, f"starts afresh, because {description} is damaged")
        return False
    inherited_reads.append_inherited_reads(attempt_path, reads)
    for split in provenance.splits:
        exposure.mark_exposed(attempt_path, split)
    _restore_child_rows(attempt_path, job_state.job_id, state_directory / _CHILD_ROWS)
    return True


def _restore_child_rows(attempt_path: Path, job_id: int, path: Path) -> None:
    """Restore the metrics and rows that a job's child processes had recorded when a snapshot was saved.

    Args:
        attempt_path: The current attempt's directory, in which child processes write their records.
        path: The file of those records that was extracted from the snapshot. It is deleted afterwards.
    """
    metric_arguments = (entry.arguments for entry in spool.read_entries(path) if entry.action == "log")
    calls = ((tuple(names), step, values) for names, step, values in metric_arguments)
    metric_writer.restore_child_metrics(attempt_path, job_id, calls)
    spool.restore_child_entries(
        attempt_path, job_id, (entry for entry in spool.read_entries(path) if entry.action != "log")
    )
    path.unlink()


def _write_snapshot_members(
    job_state: RunningJob, state_directory: Path, writer: resume_snapshots.SnapshotWriter
) -> None:
    attempt_path = job_state.attempt_path
    if (state_directory / _MAIN_ROWS).exists():
        with (state_directory / _MAIN_ROWS).open("rb") as file:
            writer.add_member(_MAIN_ROWS, iter_file_chunks(file))
    else:
        writer.add_member(_MAIN_ROWS, [])
    child_calls = scan_metric_files(list_child_metric_paths(attempt_path, job_state.job_id)).iter_calls()
    entries = chain(
        (spool.SpoolEntry(job_state.job_id, "log", list(call)) for call in child_calls),
        (entry for entry in spool.read_all_entries(attempt_path) if entry.job_id == job_state.job_id),
    )
    writer.add_member(_CHILD_ROWS, (entry.encode_line() for entry in entries if not entry.is_progress))
    read_file = partial(read_redacted_chunks, job_state.secrets.get_scanner())
    writer.add_directory(workdirs.get_workdir(attempt_path, job_state.job_id), read_file)
    # The trace is collected last, so that it covers what the job's other processes read meanwhile.
    if (trace := tracing.collect_trace(attempt_path, quiet=True)) is None:
        raise CheckError("the record of the files that this job read is gone, so no snapshot can be taken.")
    exposed, splits = exposure.is_exposed(attempt_path), exposure.list_exposed_splits(attempt_path)
    reads = inherited_reads.list_reads_for_snapshot(attempt_path, trace)
    writer.add_metadata(asdict(SnapshotProvenance(exposed, splits, trace.tracking.project.root, reads)))


def _get_snapshot_slots_or_raise(job_state: RunningJob) -> tuple[SnapshotSlot, list[SnapshotSlot]]:
    """Return where the attempts of a running job store the snapshots from which it can resume.

    Returns:
        A pair: the storage location for the current attempt, and a list of the locations for earlier
        attempts.

    Raises:
        LeaseLostError: The current attempt has ended, so another attempt may have taken over the job.
    """
    slots = resumption.list_snapshot_slots(job_state.registry, job_state.job_id)
    (slot,) = (slot for slot in slots if slot.attempt_id == job_state.attempt_id)
    # A lease that has only expired is renewed at the next heartbeat.
    if job_state.registry.db.read_with_retry(
        lambda connection: get_attempt_state(connection, job_state.attempt_id)
    ).ended:
        resumption.remove_snapshots_if_finished(job_state.registry, job_state.job_id)
        raise LeaseLostError("this attempt's lease has ended, and another attempt may have taken its job.")
    return slot, slots[: slots.index(slot)]


def _print_notice(job_state: RunningJob, message: str) -> None:
    notice = f"Job {job_state.job_id} ({job_state.order.get_job_label(job_state.job_id)}) {message}."
    print(escape_control_characters(notice), file=sys.stderr)
