"""Describing why a job failed: in full, and redacted for a job that has read held-out data."""

import contextlib
import importlib
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from registry.attempts.lifecycle import LeaseLostError
from registry.db.engine.errors import DatabaseError
from registry.errors import CheckError, SealbookError
from registry.job import packages
from registry.model.states import JobState, Status
from registry.project import code_ownership
from registry.source import importer
from registry.store.tombstones import DeletedCheckpointError, OmittedFileError
from registry.store.volume import StoreError

# These errors are no fault of the job, so it is left to be resumed rather than marked as failed.
_OUTAGE_ERRORS = (DatabaseError, StoreError, OmittedFileError, DeletedCheckpointError, LeaseLostError)
_INTERNAL_PATH_PREFIXES = (
    f"{Path(__file__).parents[2]}/",
    "<frozen",
    contextlib.__file__,
    importlib.__file__,
)
_IMPORT_HOOK_FRAME = re.compile(
    rf'^[ |]*File "{re.escape(packages.__file__)}".*\n(?:[ |]{{4,}}(?!File ).*\n)*', re.M
)
_REMOTE_FRAME = re.compile(r'^  File "(.*)", line \d+', re.M)


@dataclass(frozen=True)
class Failure:
    """The reason why an attempt ended without committing results, in a full and a redacted form.

    The redacted form is shown instead of the full one if the job had access to held-out data.
    """

    full: JobState
    redacted: JobState  # has no text or number that the job controls
    is_check: bool = False  # an assertion in the project's own code failed

    @classmethod
    def from_state(cls, state: JobState) -> "Failure":
        """Return a `Failure` whose full and redacted descriptions are both `state`.

        Use this if `state` contains nothing that could reveal held-out data, as with a timeout.
        """
        return cls(state, state)


def describe_failure(
    error: BaseException, project_suffixes: tuple[str, ...] = (), excluded_suffixes: tuple[str, ...] = ()
) -> Failure:
    """Convert `error`, including its chained exceptions, to a `Failure`.

    The result has `is_check` set if a file of the user's project raised an `AssertionError` or a `CheckError`
    anywhere in the exception chain.

    Args:
        project_suffixes: Path suffixes of files to treat as project files, even outside the project
            directory.
        excluded_suffixes: Path suffixes of files never to treat as project files.
    """
    chain = list(_walk_exception_chain(error, set()))
    check_files = [
        _get_innermost_frame_filename(linked_error)
        for linked_error in chain
        if isinstance(linked_error, AssertionError | CheckError)
    ]
    is_check = any(
        (path.endswith(project_suffixes) or code_ownership.is_project_file(path))
        and not path.endswith(excluded_suffixes)
        for path in check_files
    )
    if isinstance(error, SealbookError):
        status = Status.INTERRUPTED if isinstance(error, _OUTAGE_ERRORS) else Status.FAILED
        full = JobState(status, str(error), error.exit_code)
        if code_ownership.is_sealbook_file(_get_innermost_frame_filename(error)):
            return Failure(
                full, JobState(status, error.without_values or str(error), error.exit_code), is_check
            )
    else:
        full = JobState(Status.FAILED, _IMPORT_HOOK_FRAME.sub("", importer.format_user_traceback(error)), 1)
    return Failure(
        full, JobState(Status.FAILED, "\n\n".join(map(_format_redacted_traceback, chain)), 1), is_check
    )


def _walk_exception_chain(error: BaseException, visited_ids: set[int]) -> Iterator[BaseException]:
    """Yield the causes, contexts and group members of `error` recursively, and then `error` itself."""
    if id(error) in visited_ids or _is_remote_traceback(error):
        return
    visited_ids.add(id(error))
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for earlier in (error.__context__, error.__cause__, *members):
        if earlier is not None:
            yield from _walk_exception_chain(earlier, visited_ids)
    yield error


def _is_remote_traceback(error: BaseException | None) -> bool:
    """Return whether `error` holds a child process's traceback as text.

    A process pool sets such an object as the cause of an error that it re-raises.
    """
    return type(error).__name__.endswith("RemoteTraceback")


def _get_innermost_frame_filename(error: BaseException) -> str:
    if _is_remote_traceback(error.__cause__) and (
        remote_files := _REMOTE_FRAME.findall(str(error.__cause__))
    ):
        return str(remote_files[-1])
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return files[-1] if files else ""


def _format_redacted_traceback(error: BaseException) -> str:
    """Return the traceback of `error` without its message and without Sealbook's leading frames."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != packages.__file__]
    while frames[1:] and frames[0].filename.startswith(_INTERNAL_PATH_PREFIXES):
        del frames[0]
    frames_text = "".join(traceback.format_list(frames))
    return f"Traceback (most recent call last):\n{frames_text}{type(error).__qualname__}"
