"""`sealbook.current_job`, which works in a job's main process and in any Python process that it starts."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from registry.project.startup.sealbook_journal import JOURNAL_VARIABLE

if TYPE_CHECKING:
    from registry.job.job import Job


def current_job() -> "Job | None":
    """Return the job that this script or child process belongs to.

    Returns:
        The running `Job`, or None outside a run.

    Raises:
        InputError: The stage runs several jobs at once (`together`), so there is no single current job.
    """
    if not (attempt_path := os.environ.get(JOURNAL_VARIABLE)):
        return None
    from registry.job import sharing  # a script that runs alone need not load the registry

    return sharing.find_single_job(Path(attempt_path))
