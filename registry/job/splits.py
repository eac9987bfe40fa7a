"""Loads a data split for a running job, and verifies the files of a split whose examples are files."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from registry.errors import InputError
from registry.formats import arrays
from registry.job.running import RunningJob
from registry.project import split_files
from registry.project.startup import sealbook_journal as journal


def load_job_split(job_state: RunningJob, name: str) -> arrays.Arrays:
    """Load the data split `name` for a running job, and return its arrays by column name.

    In a column where each example is a file, the stored file hashes are replaced by local file paths.

    Raises:
        InputError: A file of the split is missing, or has changed since it was registered.
    """
    columns, file_columns = _read_stored_split(job_state, name)
    for column, paths in _get_file_paths(job_state, name, file_columns).items():
        _require_unchanged_files(job_state, name, paths, columns[column], allow_missing=False)
        columns[column] = np.array(paths, dtype=object)
    return columns


def record_split_reads(group: Sequence[RunningJob]) -> None:
    """Record, as provenance, that the jobs in `group` read each data split whose files they opened.

    This applies to splits in which each example is a file, even if the stage's code opened the files without
    calling `Job.split`. Call it after the stage function has returned.

    Args:
        group: The states of the jobs that ran in one call of the stage function.

    Raises:
        InputError: One of a split's files has changed since it was registered. The job's results would then
            be attributed to data that it may not have read.
    """
    first = group[0]
    if not (used_splits_path := first.attempt_path / journal.USED_SPLITS_FILE).exists():
        return
    for name in sorted(set(used_splits_path.read_text(encoding="utf-8").splitlines())):
        for job_state in group:
            job_state.record_read(None, "split", name)
        with journal.pause_journal():
            columns, file_columns = _read_stored_split(first, name)
        for column, paths in _get_file_paths(first, name, file_columns).items():
            # A directory that was moved after the job read it must not fail the job.
            _require_unchanged_files(first, name, paths, columns[column], allow_missing=True)


def _read_stored_split(job_state: RunningJob, name: str) -> tuple[arrays.Arrays, list[str]]:
    content = job_state.registry.store.get_buffer(job_state.context["splits"][name])
    return arrays.decode_arrays(content), arrays.list_file_columns(content)


def _get_file_paths(job_state: RunningJob, name: str, columns: Sequence[str]) -> dict[str, list[str]]:
    if not columns:
        return {}
    if paths := journal.SplitFiles(job_state.order.tracking.project.split_files).columns.get(name):
        return paths
    raise InputError(
        f'The column "{columns[0]}" of split "{name}" holds files, which the registry does not store, '
        "and this host has not found them.\n"
        "Run the study from its protocol where the files are, with --retry. If they have moved, add --data."
    )


def _require_unchanged_files(
    job_state: RunningJob,
    name: str,
    paths: Sequence[str],
    registered_hashes: NDArray[Any],
    *,
    allow_missing: bool,
) -> None:
    hashes, exists = split_files.hash_example_files(paths)
    changed = exists & (hashes != registered_hashes).any(axis=1)
    if not (invalid := changed if allow_missing else changed | ~exists).any():
        return
    position, count = int(invalid.argmax()), int(invalid.sum())
    problem = "has changed since it was registered" if changed[position] else "is missing or cannot be read"
    others = f", and {count - 1:,} more are not as registered" if count > 1 else ""
    raise InputError.quoting(
        f'The file at position {position} of split "{name}"',
        "" if name in job_state.order.held_out else f", {paths[position]},",
        f" {problem}{others}.\nPut it back and run with --retry, or run again to register the data as it is.",
    )
