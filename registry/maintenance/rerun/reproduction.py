"""Rerunning one finished job, and reporting the differences in its outputs and its environment."""

import json
import socket
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from registry.db.attempts.reruns import FinishedAttempt
from registry.handle import Registry
from registry.job import packages
from registry.maintenance.rerun.comparison import OutputDifference, compare_outputs
from registry.maintenance.rerun.original import OriginalRun, make_changed_files_error
from registry.maintenance.rerun.project_locator import LocalProject
from registry.maintenance.rerun.rerun_process import RerunOptions, RerunResult, RerunRunner


@dataclass(frozen=True)
class EnvironmentChange:
    """One difference between the environment of a job's original run and that of its rerun.

    Attributes:
        kind: What differs, such as "host", "device", "hardware", "package" or "project file".
        name: The name of the package or project file. It is empty for the other kinds.
        recorded: The value in the original run, such as a package's version or a file's hash.
        current: The value in the rerun. For a project file it is a status, such as "changed".
    """

    kind: str
    name: str
    recorded: str | None
    current: str | None


@dataclass(frozen=True)
class Reproduction:
    """The result of rerunning a job and comparing it with the recorded run."""

    job_name: str
    changes: list[EnvironmentChange]
    differences: list[OutputDifference]
    compared_count: int
    failure: str | None
    is_held_out: bool  # if True, `differences` has magnitudes only, and no values

    @property
    def is_identical(self) -> bool:
        """Whether the rerun succeeded, and nothing but timings differed."""
        return self.failure is None and all(difference.is_timing for difference in self.differences)


def reproduce_job(registry: Registry, job_id: int, options: RerunOptions) -> Reproduction:
    """Rerun the finished job `job_id` without recording it, and return the comparison with its recorded run.

    Raises:
        RefusedError: The job uses held-out data, and a project file that it reads has changed.
    """
    original = OriginalRun.from_job(registry, job_id, partial(LocalProject.from_version, registry))
    original.require_unchanged_files()
    (finish,) = (member for member in original.group if member.job_id == job_id)
    options.note(original.format_rerun_message(job_id))
    with closing(RerunRunner(registry, options)) as runner, runner.rerun_job(original) as result:
        differences, compared = ([], 0) if result.failure else compare_outputs(registry, finish, result)
        changes = list(_iter_environment_changes(original, finish, result))
    reproduction = Reproduction(
        original.format_job_name(job_id), changes, differences, compared, result.failure, result.is_held_out
    )
    if not result.is_held_out:
        return reproduction
    # Release 0.1.0 recorded no reads, so all seem unexpected. Identical outputs reveal nothing new.
    if result.unexpected_reads and not (original.reads.root is None and reproduction.is_identical):
        raise make_changed_files_error(result.unexpected_reads)
    redacted = [
        replace(difference, diff=replace(difference.diff, recorded=None, actual=None))
        for difference in differences
    ]
    return replace(reproduction, differences=redacted)


def _iter_environment_changes(
    original: OriginalRun, finish: FinishedAttempt, result: RerunResult
) -> Iterator[EnvironmentChange]:
    candidates = [
        EnvironmentChange("host", "", finish.host, socket.gethostname()),
        EnvironmentChange("device", "", finish.device, result.device_slot.device),
        EnvironmentChange("hardware", "", finish.hardware, result.device_slot.hardware),
    ]
    if job_result := result.worker_result.jobs.get(finish.job_id):
        candidates.append(EnvironmentChange("engine", "", finish.engine, job_result.engine))
    imported = packages.resolve_package_versions(result.worker_result.libraries)
    for name, version in json.loads(finish.packages or "{}").items():
        current_version = imported.get(name) or packages.get_installed_versions(name).get(name)
        candidates.append(EnvironmentChange("package", name, version, current_version))
    yield from (change for change in candidates if change.recorded != change.current)
    if original.reads.root is not None:
        for name, status in (result.unexpected_reads | original.changed_files).items():
            yield EnvironmentChange("project file", name, original.reads.hashes.get(name), status)
