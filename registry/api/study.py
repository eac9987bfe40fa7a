"""`sealbook.run` and `sealbook.Study`: the Python interface to the command `sealbook run`."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from registry import progress
from registry.api import run_study
from registry.api.options import parse_run_options
from registry.db.engine.location import resolve_database_location
from registry.db.outputs.results import list_study_results
from registry.db.seal.claims import list_claim_rows
from registry.db.seal.openings import get_freeze_hash
from registry.errors import CheckError, InputError, SealbookError
from registry.execution.scheduler.run import RunOutcome
from registry.job.current import current_job
from registry.protocol.python_studies import StudyDeclaration, is_loading
from registry.terminal.output_format import OutputFormat
from registry.terminal.task_progress import TaskProgressDisplay


@dataclass(frozen=True)
class Run:
    """The state and results of a study after `sealbook.run` or `Study.run` has returned.

    Attributes:
        study: The study's name.
        version: The number of the study version that ran.
        frozen: The hash that identifies the version's freeze, or None if the version is not frozen.
        awaits_opening: Whether the remaining jobs need the held-out splits to be opened with `open=True`.
        claims: Each claim, by name, as a dict with the columns of the SQL view `claims`.
        results: The results that stages recorded, primary results first, as dicts with the columns of the SQL
            view `results`.
    """

    study: str
    version: int
    frozen: str | None
    awaits_opening: bool
    claims: dict[str, dict[str, Any]] = field(repr=False)
    results: list[dict[str, Any]] = field(repr=False)


class Study(StudyDeclaration):
    """A study that is declared in Python, in one file or notebook.

    The constructor takes the same keys as a TOML protocol (a study's definition file) and its `[data]` table,
    as keyword arguments.
    """

    def run(self, **options: Any) -> Run:
        """Run this study's unfinished jobs. Equivalent to `sealbook.run(self, **options)`.

        Args:
            **options: `db` and the other keyword arguments of `sealbook.run`.

        Returns:
            The study's state, claims and results after the run.

        Raises:
            SealbookError: In the same cases as `sealbook.run`.
        """
        return run(self, **options)


def run(
    protocol: Study | str | os.PathLike[str], *, db: str | os.PathLike[str] | None = None, **options: Any
) -> Run:
    """Run a study's unfinished jobs, then print its results and an audit, as `sealbook run` does.

    Without `open=True`, the run stops at the freeze and the held-out splits stay sealed.

    Args:
        protocol: A `Study`, the path of a protocol, or the name of a registered or built-in study.
        db: The path of a SQLite registry, or a `postgresql://` URL. Defaults to `SEALBOOK_DB`, or else the
            nearest `.sealbook` directory.
        **options: The options of `sealbook run`, with underscores for hyphens and `as_name` for `--as`:
            `open`, `frozen`, `rehearse`, `until`, `retry`, `amend`, `data`, `set`, `unset`, `as_name`,
            `budget`, `device`, `max_jobs`, `threads`, `scheduler`, `meter_command` and `meter_every`.
            `rehearse` and `set` take dicts, as in `rehearse={"test": "validation"}` and `set={"train.epochs":
            3}`, and `unset` takes a list of keys.

    Returns:
        The study's state, claims and results after the run.

    Raises:
        SealbookError: The command would exit with an error: an argument or the protocol is invalid, a guard
            refuses the run, a job does not finish, or the audit finds a problem. Also raised if called from
            inside a job, or while a study's file is being loaded.
    """
    if is_loading.get() or current_job():
        raise InputError(
            "A study cannot be run while its file is being loaded, or from inside a job.\n"
            'Put the call under `if __name__ == "__main__":`.'
        )
    parsed_options = parse_run_options(options)
    if not isinstance(protocol, StudyDeclaration | str | os.PathLike):
        raise InputError(f"protocol must be a Study, a path or a name, not {type(protocol).__name__}.")
    study = protocol.definition() if isinstance(protocol, StudyDeclaration) else os.fsdecode(protocol)
    if isinstance(study, str) and "\0" in study:
        raise InputError("protocol holds a NUL character. Pass a Study, a path or a name.")
    with ExitStack() as resources, progress.attach_listener(TaskProgressDisplay()):
        request = run_study.build_run_request(study, parsed_options, resources)
        outcome, exit_code = run_study.run_study_and_print_summary(
            resolve_database_location(db), request, OutputFormat.table, resources
        )
        if unsuccessful := outcome.summary.unsuccessful:
            raise SealbookError(
                f"{len(unsuccessful)} of its jobs did not finish. The first: {unsuccessful[0].reason}"
            )
        if exit_code:
            raise CheckError(f"the audit of {outcome.version.study} found problems.")
        return _build_run_result(outcome)


def _build_run_result(outcome: RunOutcome) -> Run:
    registry, version = outcome.registry, outcome.version
    with registry.db.read() as connection:
        return Run(
            version.study,
            version.number,
            get_freeze_hash(connection, version.id),
            outcome.awaits_opening,
            {row.name: _row_to_dict(row) for row in list_claim_rows(connection, version.study)},
            list(map(_row_to_dict, list_study_results(connection, version.study))),
        )


def _row_to_dict(row: object) -> dict[str, Any]:
    return {name: value.value if isinstance(value, Enum) else value for name, value in vars(row).items()}
