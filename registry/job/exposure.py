"""Marker files that record whether a running job has been "exposed", that is, has accessed held-out data.

The markers are files in the attempt's directory, so that a child process of the job can create them, and so
that they remain if a process is killed.
"""

import os
from pathlib import Path

from registry.project.startup import sealbook_journal as journal

OUTPUT, EXPOSED, SPLITS = journal.OUTPUT_FILE, journal.EXPOSED_FILE, journal.HELD_OUT_SPLITS_FILE


def mark_exposed(attempt_path: Path, split: str | None = None) -> None:
    """Record that a running job is about to read held-out data, by creating a marker file.

    Call this before the data is read.

    Args:
        attempt_path: The directory of the job's attempt. The marker applies to all jobs that share it.
        split: The name of the held-out split, if it is known, to add to the list of splits that were read.
    """
    journal.mark_job_exposed(str(attempt_path))
    if split is not None and split not in list_exposed_splits(attempt_path):
        with (attempt_path / SPLITS).open("a", encoding="utf-8") as file:
            file.write(f"{split}\n")


def is_exposed(attempt_path: Path) -> bool:
    """Return whether the job whose attempt uses the directory `attempt_path` may have read held-out data."""
    return os.path.lexists(attempt_path / EXPOSED)


def get_exposure_offset(attempt_path: Path) -> int | None:
    """Return how many bytes a job had printed when it first accessed held-out data, or None if it has not.

    The number is read from a marker file in the attempt's directory `attempt_path`. If that file is still
    being written, the result is 0.
    """
    try:
        size = (attempt_path / EXPOSED).read_bytes().strip()
    except FileNotFoundError:
        return None
    return int(size) if size.isdigit() else 0


def list_exposed_splits(attempt_path: Path) -> list[str]:
    """Return the sorted names of the held-out splits read by the jobs whose directory is `attempt_path`."""
    try:
        return sorted(set((attempt_path / SPLITS).read_text(encoding="utf-8").splitlines()))
    except FileNotFoundError:
        return []
