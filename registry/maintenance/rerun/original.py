"""The record of how a finished job was run, from which the job can be run again in the same way."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from pathlib import Path

from sqlalchemy import Connection

from registry.attempts import budgets
from registry.db.attempts.events import find_job_summary
from registry.db.attempts.reruns import (
    FinishedAttempt,
    get_consumed_output_paths,
    list_attempt_durations,
    list_finished_attempts,
    list_finished_attempts_by_start_event,
)
from registry.db.attempts.traces import list_exposed_path_keys
from registry.db.reporting.job_details import get_job_visibility
from registry.db.studies.sources import get_source_file_hashes
from registry.display import format_count
from registry.errors import CheckError, InputError, RefusedError, SealedError
from registry.execution.devices import discovery
from registry.formats import arrays
from registry.handle import Registry
from registry.maintenance.rerun.project_locator import LocalProject, needs_stored_source
from registry.maintenance.rerun.recorded_files import RecordedFiles
from registry.model.caveats import format_truncated_list
from registry.model.job_graph import format_job_label
from registry.model.money import Budget, format_micro_dollars
from registry.model.order import WorkOrder
from registry.model.project import ReadKind, TraceSettings
from registry.model.protocol import Stage
from registry.project import split_files
from registry.project.boundary import ProjectBoundary
from registry.store.store import Store

_MAX_HEADER_BYTES = 100_000_000  # the most that safetensors allows


@dataclass(frozen=True)
class OriginalRun:
    """The record of how a finished job was run, including the jobs that ran with it in the same process.

    Those jobs, its group, are rerun with it because they can affect its floating-point rounding.
    """

    group: list[FinishedAttempt]
    local_project: LocalProject
    source_files: dict[str, str]
    reads: RecordedFiles
    budget: Budget
    attempt_seconds: list[float | None]  # one per attempt, since the last may have resumed from a snapshot

    @classmethod
    def from_job(
        cls, registry: Registry, job_id: int, locate_project: Callable[[int], LocalProject]
    ) -> "OriginalRun":
        """Load the record of how the finished job `job_id` was run.

        Args:
            locate_project: A function that returns the project on this host for a study version's ID.

        Raises:
            InputError: The job does not exist or has not finished.
            SealedError: The job uses held-out data, and either has not finished or has results that may not
                be shown.
        """
        with registry.db.read() as connection:
            attempt = _get_finished_job(connection, job_id)
            group = [
                member
                for member in list_finished_attempts_by_start_event(connection, attempt.start)
                if _are_job_results_visible(connection, member)
            ]
            source_files = get_source_file_hashes(connection, attempt.source_sha256)
            reads = RecordedFiles.from_attempt(connection, attempt.attempt_id)
            budget = budgets.get_budget(connection, attempt.budget)
            attempt_seconds = list_attempt_durations(connection, job_id)
        return cls(group, locate_project(attempt.version_id), source_files, reads, budget, attempt_seconds)

    @property
    def first_job(self) -> FinishedAttempt:
        """The first of the jobs that ran in one process. All have the same stage, source and device."""
        return self.group[0]

    @property
    def stage(self) -> Stage:
        """The definition of the job's stage in the study's protocol."""
        return self.local_project.version.protocol.stages[self.first_job.stage]

    @property
    def seconds(self) -> float:
        """The total recorded duration of the job's attempts."""
        return sum(filter(None, self.attempt_seconds))

    @property
    def cost_warning(self) -> str | None:
        """A sentence that estimates the cost of a rerun, or None if the job's budget has no hourly price."""
        if not self.budget.hourly:
            return None
        cost = format_micro_dollars(
            ceil((self.seconds + self.budget.allowance) * self.budget.hourly / 3600 / 1e4) * 10**4
        )
        return (
            f'It ran on the priced budget "{self.budget.name}", where it would cost about {cost} again, '
            "and no budget records a rerun."
        )

    @property
    def overwrite_warning(self) -> str | None:
        """A warning that lists the files that have changed since the job wrote them, or None if none have.

        A rerun overwrites these files. They are restored afterwards, unless the rerun is killed.
        """
        names = self.reads.list_overwritten_files(self.local_project.project)
        return (
            f"It writes over files that have changed since: {format_truncated_list(names)}."
            if names
            else None
        )

    def list_written_files(self, registry: Registry) -> list[Path]:
        """Return the paths of the project files that the job is recorded to have written."""
        attempt_ids = [member.attempt_id for member in self.group]
        names = registry.db.read_with_retry(
            lambda connection: get_consumed_output_paths(connection, attempt_ids)
        )
        return [
            Path(ProjectBoundary(self.local_project.project).to_absolute_path(name))
            for name in sorted({*names, *self.reads.writes})
        ]

    @cached_property
    def uses_stored_source(self) -> bool:
        """Whether a rerun must use the copy of the job's source code in the file store.

        This is so if the job's function is in an installed package whose files have changed since
        registration.
        """
        return needs_stored_source(self.first_job.function, self.source_files)

    @cached_property
    def changed_files(self) -> dict[str, str]:
        """The project files that differ from what the job read, each mapped to "changed" or "gone"."""
        return self.reads.find_changed_files(
            self.local_project.project, self.source_files if self.uses_stored_source else {}
        )

    @property
    def thread_count(self) -> int:
        """The default number of threads for rerunning the job.

        A job that measures running time, or is its stage's only job, gets one thread per core. If it first
        ran on a CPU, that is the recorded core count, capped at this host's core count. If not, it is the
        number of cores that jobs may use on this host. Any other job gets one thread.
        """
        job_count = sum(job.stage == self.first_job.stage for job in self.local_project.version.jobs)
        cores = re.search(r", (\d+) cores?$", self.first_job.hardware)
        if cores and (self.stage.timed or job_count == 1):
            return min(int(cores[1]), discovery.count_available_cores())
        return discovery.choose_thread_count(job_count=job_count, timed=self.stage.timed)

    def format_label(self, finish: FinishedAttempt) -> str:
        """Return a job's display label: its stage's name and the parameter values that vary within the stage.

        Args:
            finish: The finished attempt of the job to label.
        """
        params = json.loads(finish.params)
        return format_job_label(finish.stage, {key: params[key] for key in self.stage.grid if key in params})

    def format_job_name(self, job_id: int) -> str:
        """Return the name of `job_id` for messages, such as `job 7 (study: label)`."""
        (finish,) = (member for member in self.group if member.job_id == job_id)
        return f"job {job_id} ({self.local_project.version.study}: {self.format_label(finish)})"

    def format_rerun_message(self, job_id: int) -> str:
        """Return the message shown before `job_id` is rerun, with its duration and any warnings."""
        other_count = len(self.group) - 1
        group_note = (
            f", together with the {format_count(other_count, 'other')} of its group" if other_count else ""
        )
        duration = format_rerun_duration(self.seconds)
        message = f"Running {self.format_job_name(job_id)} again{group_note}. It took {duration}."
        return " ".join(filter(None, [message, self.cost_warning, self.overwrite_warning]))

    def require_unchanged_files(self) -> None:
        """Raise `RefusedError` if the job uses held-out data and a project file that it read has changed."""
        if self.first_job.sealed and self.changed_files:
            raise make_changed_files_error(self.changed_files)

    def build_work_order(self, registry: Registry, threads: int) -> WorkOrder:
        """Return the `WorkOrder` that reruns all the jobs of the original process with `threads` threads."""
        version, stage, first = self.local_project.version, self.stage, self.first_job
        splits = json.loads(first.context).get("splits", {})
        data_files = list(
            map(
                ProjectBoundary(self.local_project.project).to_absolute_path,
                self.reads.list_names(ReadKind.DATA),
            )
        )
        packed = self._serialize_split_file_paths(registry, splits)
        project = replace(self.local_project.project, data_files=tuple(data_files), split_files=packed)
        exposing = tuple(registry.db.read_with_retry(list_exposed_path_keys))
        return WorkOrder(
            study=version.study,
            version_id=version.id,
            stage=stage.name,
            job_ids=tuple(member.job_id for member in self.group),
            labels=tuple(map(self.format_label, self.group)),
            params=tuple(member.params for member in self.group),
            contexts=tuple(member.context for member in self.group),
            function=first.function,
            source_sha256=first.source_sha256,
            source_files=self.source_files,
            from_other_release=self.uses_stored_source,
            held_out=tuple(version.protocol.held_out),
            source_directory=self.local_project.get_stage_directory(stage.name),
            together=stage.together,
            timed=stage.timed,
            timeout=stage.timeout and stage.timeout * len(self.attempt_seconds),
            budget=first.budget,
            retry_until=0,
            tracking=TraceSettings(
                project,
                tuple(stage.files),
                tuple(stage.ignore),
                first.sealed,
                exposing,
                readable=tuple(splits),
            ),
            threads=threads,
            args=stage.args,
        )

    def _serialize_split_file_paths(self, registry: Registry, splits: dict[str, str]) -> str:
        """Return the paths of the files, such as images, that the data `splits` refer to, as one string.

        The registry does not store these paths, so the study's data loader is called to get them. The string
        is empty if no split has a `Files` column.

        Args:
            splits: The hash of each data split that the job uses, by name.

        Raises:
            InputError: The loader no longer returns the same splits.
        """
        if not (
            file_splits := {
                name: digest for name, digest in splits.items() if _has_file_columns(registry.store, digest)
            }
        ):
            return ""
        for loaded in self.local_project.iter_loaded_splits(registry):
            if all(name in loaded and loaded[name].sha256 == digest for name, digest in file_splits.items()):
                return split_files.serialize_example_file_paths(loaded.values())
        raise InputError(
            f'The examples of split "{min(file_splits)}" are files, which the registry does not store, '
            "and its loader no longer finds the same ones.\nPut them back where they were."
        )


def make_changed_files_error(files: dict[str, str]) -> RefusedError:
    """Return the error that refuses to rerun a held-out job because project `files` have changed.

    Args:
        files: The status of each file, such as "changed" or "gone", by name.
    """
    names = format_truncated_list([f"{name} ({status})" for name, status in files.items()])
    return RefusedError(
        f"it uses held-out data, and these project files are not as it read them: {names}.\n"
        "That would try a new choice on held-out data without a record. Put them back as they were: the view "
        "`reads` has their hashes, and `sealbook source HASH` prints any that git tracked or `files` named."
    )


def format_rerun_duration(seconds: float) -> str:
    """Format `seconds` as seconds, minutes or hours, whichever suits its size."""
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def _get_finished_job(connection: Connection, job_id: int) -> FinishedAttempt:
    if (job := find_job_summary(connection, job_id)) is None:
        raise InputError(f"There is no job {job_id}. `sealbook runs STUDY` lists their IDs.")
    if (attempts := list_finished_attempts(connection, [job_id])) and _are_job_results_visible(
        connection, attempts[0]
    ):
        return attempts[0]
    if job.is_held_out:
        raise SealedError(
            f"job {job_id} is held out and has not finished on the record, so running it would be a look.\n"
            "`sealbook run STUDY --open` runs it."
        )
    raise InputError(
        f"Job {job_id} has not finished, so there is nothing to compare with. "
        "`sealbook debug STUDY STAGE` runs a job without keeping it."
    )


def _are_job_results_visible(connection: Connection, finish: FinishedAttempt) -> bool:
    return not finish.sealed or get_job_visibility(connection, finish.job_id).get(finish.version_id, False)


def _has_file_columns(store: Store, digest: str) -> bool:
    """Return whether the stored data split with hash `digest` has a column of file references (`Files`).

    Only the header of the split's safetensors file is read. If it is unreadable the result is False, and a
    job that needs the split reports the error later.
    """
    header = b""
    with suppress(CheckError, ValueError):
        for chunk in store.fetch_chunks(digest):
            if len(header := header + chunk) >= 8 + min(
                int.from_bytes(header[:8], "little"), _MAX_HEADER_BYTES
            ):
                return bool(arrays.list_file_columns(header))
    return False
