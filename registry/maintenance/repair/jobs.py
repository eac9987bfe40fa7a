"""Restoring stored outputs by rerunning the jobs that produced them."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

from registry import progress
from registry.db.attempts.reruns import list_finished_attempts
from registry.display import extract_summary_line
from registry.errors import CheckError, SealbookError
from registry.maintenance.repair.derivation import FOREIGN_CODE_MESSAGE
from registry.maintenance.repair.missing_files import ContentMismatchError, MissingFile, RepairTracker
from registry.maintenance.rerun.original import OriginalRun, format_rerun_duration
from registry.maintenance.rerun.project_locator import LocalProject
from registry.maintenance.rerun.rerun_process import RerunOptions, RerunResult, RerunRunner
from registry.store.store import Store, get_digest_path

OUTPUT_CONTENT_KINDS = ("arrays", "weights", "file")
# The limit on the total recorded duration of the jobs that one repair runs without --rerun.
AUTO_RERUN_SECONDS = 600


@dataclass(frozen=True)
class _PlannedRerun:
    original: OriginalRun
    job_id: int
    missing_files: list[MissingFile]


def restore_files_by_rerunning_jobs(
    tracker: RepairTracker,
    locate_project: Callable[[int], LocalProject],
    options: RerunOptions,
    *,
    may_run_any: bool,
) -> None:
    """Restore the missing output files in `tracker` by rerunning the jobs that produced them.

    The jobs run in their original order, so that each job's inputs are restored before it runs.

    Args:
        locate_project: A function that takes a study version's ID and returns its project on this host.
        options: The settings for each rerun, such as the device and thread count.
        may_run_any: Whether to also rerun jobs that cost money, take long, overwrite changed project files,
            or have code that has never run on this host.
    """
    planned_reruns, spent_seconds = list(_plan_reruns(tracker, locate_project)), 0.0
    with (
        closing(RerunRunner(tracker.registry, options)) as runner,
        progress.track_task("Running jobs again", len(planned_reruns), "jobs") as task,
    ):
        for planned in planned_reruns:
            original = planned.original
            if missing_files := [file for file in planned.missing_files if tracker.is_missing(file.sha256)]:
                skip_reason = None if may_run_any else _get_skip_reason(original, spent_seconds)
                if not (obstacle := _get_refusal_reason(original) or skip_reason):
                    obstacle = _rerun_job(tracker, runner, planned, options)
                    spent_seconds += original.seconds
                for file in missing_files if obstacle else ():
                    file.obstacles.append(f"The {original.format_job_name(planned.job_id)} {obstacle}")
            task.advance()


def _plan_reruns(
    tracker: RepairTracker, locate_project: Callable[[int], LocalProject]
) -> Iterator[_PlannedRerun]:
    by_job: dict[int, dict[str, MissingFile]] = {}
    for file in tracker.list_unrestored_files(*OUTPUT_CONTENT_KINDS):
        for job_id in (
            job_id for use in file.uses if use.holds in OUTPUT_CONTENT_KINDS for job_id in use.jobs
        ):
            by_job.setdefault(job_id, {})[file.sha256] = file
    for attempt in tracker.registry.db.read_with_retry(
        lambda connection: list_finished_attempts(connection, by_job)
    ):
        if attempt.job_id in by_job:
            original = OriginalRun.from_job(tracker.registry, attempt.job_id, locate_project)
            group = [by_job.pop(member.job_id, {}) for member in original.group]
            missing_files = {digest: file for job_files in group for digest, file in job_files.items()}
            yield _PlannedRerun(original, attempt.job_id, list(missing_files.values()))


def _get_refusal_reason(original: OriginalRun) -> str | None:
    try:
        original.require_unchanged_files()
    except SealbookError as error:
        return f"was not run again: {error}"
    return None


def _get_skip_reason(original: OriginalRun, spent_seconds: float) -> str | None:
    """Return a message that says why a repair reruns a job only with `--rerun`, or None if it needs no flag.

    The flag is needed if the job costs money, would overwrite changed files, has code that has never run on
    this host, or would take the total rerun time over `AUTO_RERUN_SECONDS`.

    Args:
        original: The record of how the job first ran.
        spent_seconds: The total recorded duration of the jobs that this repair has already rerun.
    """
    reasons = [
        original.cost_warning,
        original.overwrite_warning,
        FOREIGN_CODE_MESSAGE if original.local_project.is_foreign else None,
    ]
    if spent_seconds + original.seconds > AUTO_RERUN_SECONDS:
        others = (
            f", beside the {format_rerun_duration(spent_seconds)} of those before it" if spent_seconds else ""
        )
        reasons.append(f"It took {format_rerun_duration(original.seconds)}{others}.")
    return (
        f"was not run again. {' '.join(filter(None, reasons))} Add --rerun to run it."
        if any(reasons)
        else None
    )


def _rerun_job(
    tracker: RepairTracker, runner: RerunRunner, planned: _PlannedRerun, options: RerunOptions
) -> str | None:
    """Rerun the job in `planned`, and restore each missing file that it reproduces with the recorded hash.

    If `tracker` is in dry-run mode, nothing runs, and the missing files are only marked as candidates for a
    rerun.

    Returns:
        The explanation to report for any file that is still missing afterwards, or None in a dry run.
    """
    original, origin = planned.original, f"running {planned.original.format_job_name(planned.job_id)} again"
    if tracker.is_dry_run:
        for file in planned.missing_files:
            file.would_try = (
                file.would_try or f"{origin}, which took {format_rerun_duration(original.seconds)}"
            )
        return None
    options.note(original.format_rerun_message(planned.job_id))
    try:
        with runner.rerun_job(original) as result:
            # Even a job that has failed may have stored the file first.
            for file in planned.missing_files:
                if result.store.volume.get_size(get_digest_path(file.sha256)) is not None:
                    tracker.try_restore_file(
                        file.sha256, _read_rerun_chunks(result.store, file.sha256), origin
                    )
            return _explain_restore_failure(tracker, original, result)
    except SealbookError as error:
        return f"could not run again: {tracker.clarify_missing_file_error(str(error))}"


def _read_rerun_chunks(store: Store, digest: str) -> Iterator[bytes]:
    try:
        yield from store.fetch_chunks(digest)
    except CheckError:
        raise ContentMismatchError from None


def _explain_restore_failure(tracker: RepairTracker, original: OriginalRun, result: RerunResult) -> str:
    if result.failure is not None:
        failure = tracker.clarify_missing_file_error(result.failure)
        summary = extract_summary_line(failure) if "Traceback" in failure else failure
        return f"failed when it ran again: {summary}"
    changed = result.unexpected_reads | original.changed_files if original.reads.root else {}
    if changed:
        return f"made other bytes when it ran again, and {min(changed)} is not as it read it."
    hardware = original.first_job.hardware
    hardware_note = f" It first ran on {hardware}." if hardware != result.device_slot.hardware else ""
    return f"made other bytes when it ran again.{hardware_note} `sealbook reproduce` says what differs."
