"""The state of a job while its stage runs, with the rows that it has recorded and not yet committed."""

import json
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from sqlalchemy import Table

from registry import limits
from registry.db.ledger import Rows
from registry.db.outputs.rows import OutputRow
from registry.display import escape_control_characters
from registry.errors import InputError, SealedError, suggest_name
from registry.formats.values import to_label_text
from registry.handle import Registry
from registry.job import kinds, spool
from registry.job.kinds import OutputKind
from registry.job.metric_file import list_child_metric_paths
from registry.job.metric_reader import MetricReader, scan_metric_files
from registry.job.metric_writer import MetricWriter, append_child_metric_call, describe_metric_limit
from registry.model.order import WorkOrder
from registry.redaction.job_secrets import JobSecrets


@dataclass
class RunningJob:
    """The mutable state of a running job, including the rows that it has recorded but not yet committed.

    In a child process of the job, the methods write what is recorded to files in the attempt's directory,
    from which the main process reads it.

    Those files and saved snapshots refer by name to the methods `note`, `add` and `log`, and to the
    attributes that `note` sets, so these must not be renamed. The module `sharing` defines how an instance is
    pickled.
    """

    registry: Registry
    order: WorkOrder
    job_id: int
    attempt_id: int
    params: dict[str, Any]
    context: dict[str, Any]  # see `formats.keys.build_job_context`
    attempt_path: Path  # the directory for this attempt's marker files, rows and metrics
    pid: int | None  # the job's main process, if it is this process or the one that forked it
    rows: dict[Table, list[OutputRow]] = field(default_factory=lambda: defaultdict(list))
    metric_writer: MetricWriter = field(init=False)
    progress: float | None = None
    engine: str | None = None
    divergence: str | None = None
    why_cut: str | None = None  # why further metrics are dropped
    resumed: bool | None = None  # None until this process first needs it; see `resuming`
    _mirror_path: Path | None = None
    _keys: set[tuple[Any, ...]] = field(default_factory=set)
    _row_count: int = 0
    _is_closed: bool = False

    def __post_init__(self) -> None:
        self._lock = threading.RLock()  # a signal handler may record too
        self.metric_writer = MetricWriter(self.attempt_path, self.job_id)

    @classmethod
    def from_order(
        cls,
        registry: Registry,
        order: WorkOrder,
        job_id: int,
        attempt_id: int,
        attempt_path: Path,
        *,
        is_main_process: bool = True,
    ) -> "RunningJob":
        """Create the initial state for running the job `job_id`.

        Args:
            order: The request that was sent to this worker. It has the parameters of one or more jobs,
                including this one.
            attempt_path: The directory for the attempt's temporary files.
            is_main_process: False if the caller is a child process that the job started.
        """
        index = order.job_ids.index(job_id)
        params, context = json.loads(order.params[index]), json.loads(order.contexts[index])
        return cls(
            registry,
            order,
            job_id,
            attempt_id,
            params,
            context,
            attempt_path,
            os.getpid() if is_main_process else None,
        )

    @property
    def is_main_process(self) -> bool:
        """Whether this process is the job's main process, and not a child of it."""
        return self.pid == os.getpid()

    @cached_property
    def secrets(self) -> JobSecrets:
        """The credentials, such as API tokens, that must not appear in what this job records."""
        return JobSecrets(self.attempt_path, [str(Path.cwd()), self.order.source_directory])

    def require_no_secrets(self, texts: Iterable[str], noun: str) -> None:
        """Raise `SecretError` if any of `texts`, which the job is about to record, contains a credential.

        Args:
            noun: What the error message calls the texts, such as "metric name".
        """
        advice = "Leave it out of what the job records."
        self.secrets.get_scanner().require_no_secrets(
            "\n".join(texts), f"the {noun} that this job records", advice
        )

    def note(self, name: str, value: float | str) -> None:
        """Set the attribute `name` to `value`. A child process also sends the change to the main process.

        Args:
            name: One of "progress" (the fraction that is complete), "engine" (the name of the implementation
                in use), "divergence" (why the job diverged) and "why_cut" (why further metrics are dropped).

        Raises:
            JobClosedError: The job has ended. This is not raised when the main process sets "progress".
        """
        setattr(self, name, value)
        self._write_call_for_other_processes("note", name, value)
        if self._is_closed and name != "progress":  # checked last, since `close` may run on another thread
            raise spool.JobClosedError

    def close(self) -> None:
        """Make any later call that records an output, on any thread, raise `JobClosedError`.

        Otherwise such a call would be lost silently, because it comes too late for the job's database commit.
        """
        with self._lock:
            self._is_closed = True
        self.metric_writer.close()

    def add(self, kind: OutputKind, rows: Iterable[OutputRow]) -> None:
        """Record output `rows` of one `kind`, to be written to the database when the job finishes.

        Raises:
            InputError: The job has too many rows, or a row has the same unique key as an earlier one. A
                duplicate is refused because averages would count it twice.
            SecretError: A row contains a credential.
            JobClosedError: The job has ended.
        """
        new_rows = list(rows)
        if kind is not kinds.READING:
            texts = {cell for row in new_rows for cell in row.values() if isinstance(cell, str)}
            self.require_no_secrets(texts, kind.noun)
        # A fork may have copied the lock while it was held.
        with self._lock if self.is_main_process else nullcontext():
            if self._is_closed:
                raise spool.JobClosedError
            self._add_rows(kind, new_rows)

    def _add_rows(self, kind: OutputKind, new_rows: list[OutputRow]) -> None:
        keys = set()
        if self.resumed and self._has_recorded_rows(kind, new_rows):
            return
        for row in new_rows if kind.key else ():
            if (key := (kind, *(row[name] for name in kind.key))) in self._keys or key in keys:
                requested_row = restore_requested_split_name(row)
                key_text = ", ".join(
                    f"{n} {requested_row[n]}" for n in kind.key if requested_row.get(n) not in (None, "{}")
                )
                raise InputError.quoting(
                    f"This job has already recorded the {kind.noun}",
                    f" with {key_text}",
                    ". Each is recorded once.",
                )
            keys.add(key)
        self._reserve_rows(len(new_rows))
        self._keys |= keys
        if not self._write_call_for_other_processes("add", kind.table.name, new_rows):
            self.rows[kind.table].extend(row | {"job_id": self.job_id} for row in new_rows)

    def log(self, names: Sequence[str], step: int | None, values: list[float | None]) -> None:
        """Append the metric `names` and `values` of one call of `Job.log` to this process's metric file.

        If the job has logged too many values, or they cannot be written, print one warning and drop this and
        all later calls.
        """
        if self.why_cut or not names:
            return
        writer, is_main_process = self.metric_writer, self.is_main_process
        if is_main_process and writer.append_call(names, step, values):
            if self._mirror_path:
                self._write_call_for_other_processes("log", names, step, values)
        elif not is_main_process and writer.reserve_metric_quota(len(names)):
            append_child_metric_call(self.attempt_path, self.job_id, (names, step, values))
        else:
            self.note("why_cut", str(writer.stop_reason))
            self._warn_of_dropped_metrics()

    def collect_metrics(self) -> MetricReader:
        """Return a reader of the metrics that all the job's processes logged, up to the maximum for one job.

        Call this after the stage function has returned.
        """
        main_segment = self.metric_writer.get_segment()
        capacity = (
            0 if self.metric_writer.stop_reason else limits.MAX_METRIC_VALUES - main_segment.value_count
        )
        children = scan_metric_files(
            list_child_metric_paths(self.attempt_path, self.job_id), max_values=capacity
        )
        if children.is_truncated and not self.why_cut:
            self.why_cut = describe_metric_limit()
            self._warn_of_dropped_metrics()
        return MetricReader([main_segment, *children.segments], children.is_truncated)

    def _warn_of_dropped_metrics(self) -> None:
        job = f"job {self.job_id} ({self.order.get_job_label(self.job_id)})"
        warning = f"Warning: {job} goes on, but no more of what it logs is kept: {self.why_cut}."
        print(escape_control_characters(warning), file=sys.stderr)

    def replay_spool_entry(self, entry: spool.SpoolEntry) -> None:
        """Repeat on this object the method call, such as `add` or `log`, that `entry` describes.

        The call was made in a child process, or saved in a snapshot of an earlier attempt. Rows that are
        already recorded identically are skipped, because in distributed training several processes may record
        the same rows.
        """
        if entry.action != "add":
            getattr(self, entry.action)(*entry.arguments)
            return
        table, rows = entry.arguments
        kind = next(kind for kind in kinds.ALL if kind.table.name == table)
        if kind is kinds.READING:
            for row in rows:
                self.record_read(**row)
        elif not self._has_recorded_rows(kind, rows):
            self.add(kind, rows)

    def restore_from_spool_entries(self, entries: Iterable[spool.SpoolEntry]) -> None:
        """Replace the rows and metrics recorded so far with those in an earlier attempt's snapshot.

        The records of which data splits and upstream outputs this attempt has read are kept.

        Args:
            entries: The method calls, such as `add` and `log`, that the snapshot saved. They are repeated on
                this object.
        """
        readings = self.rows[kinds.READING.table]
        self.rows, self._keys, self._row_count, self.why_cut = defaultdict(list), set(), 0, None
        self.metric_writer.clear()
        for entry in entries:
            self.replay_spool_entry(entry)
        for row in readings:
            self.record_read(row["input_id"], row["kind"], row["name"])

    def start_spooling_to_file(self, path: Path) -> None:
        """Write what this process has recorded to the file `path`, and append all later records too.

        A child process that saves a snapshot of the job reads this file, since it cannot read this process's
        memory.
        """
        calls: list[tuple[str, list[Any]]] = [
            ("note", [n, getattr(self, n)])
            for n in ("engine", "divergence", "why_cut")
            if getattr(self, n) is not None
        ]
        for table, rows in self.rows.items():
            calls.append(("add", [table.name, [{n: row[n] for n in row if n != "job_id"} for row in rows]]))
        with path.open("wb") as file:
            metric_calls = MetricReader([self.metric_writer.get_segment()]).iter_calls()
            file.writelines(
                spool.SpoolEntry(self.job_id, "log", list(call)).encode_line() for call in metric_calls
            )
            file.writelines(spool.SpoolEntry(self.job_id, *call).encode_line() for call in calls)
        self._mirror_path = path

    def _has_recorded_rows(self, kind: OutputKind, rows: list[OutputRow]) -> bool:
        may_repeat = kind.key and any((kind, *(row[name] for name in kind.key)) in self._keys for row in rows)
        # These kinds have no keys, but are recorded together with mask outcomes and policies, which do.
        if not (may_repeat or kind in (kinds.CLASS_OUTCOME, kinds.CERTIFICATE, kinds.CERTIFIED_RISK)):
            return False
        return all(row | {"job_id": self.job_id} in self.rows[kind.table] for row in rows)

    def _write_call_for_other_processes(self, action: str, *arguments: Any) -> bool:
        """Append a method call to a file, so that another process of the job can repeat it.

        A child process writes to a file that the main process reads. The main process writes only if
        `start_spooling_to_file` has set a file for it, and omits progress updates.

        Args:
            action: The name of the `RunningJob` method that was called with `arguments`.

        Returns:
            Whether the calling process is a child process of the job.
        """
        if is_child := not self.is_main_process:
            spool.write_entry(self.attempt_path, spool.SpoolEntry(self.job_id, action, list(arguments)))
        elif (
            self._mirror_path
            and not (entry := spool.SpoolEntry(self.job_id, action, list(arguments))).is_progress
        ):
            spool.append_entry(self._mirror_path, entry)
        return is_child

    def get_output_rows(self) -> dict[str, Rows]:
        """Return the job's recorded rows, except logged metrics, as a mapping from table name to rows."""
        return {table.name: rows for table, rows in self.rows.items()}

    def record_read(self, input_id: int | None, kind: str, name: str) -> None:
        """Record, as provenance, that the job read a data split or an output of an upstream job.

        Args:
            input_id: The ID of the upstream job, or None for a data split.
            kind: The type of what was read, such as "split" or "checkpoint".
            name: The name of what was read.
        """
        if (key := (kinds.READING, input_id, kind, name)) not in self._keys:
            self._keys.add(key)
            self.add(kinds.READING, [{"input_id": input_id, "kind": kind, "name": name}])

    def resolve_model_label_columns(self, arm: object, seed: object, endpoint: object) -> dict[str, Any]:
        """Return the columns that identify which model an output row describes.

        They are `arm` (the experimental condition), `seed` and `endpoint` (the checkpoint's name). An
        argument that is None defaults to the job's parameter of the same name.
        """
        default_seed = limits.to_int64_or_none(self.params.get("seed"))
        return {
            "arm": to_label_text(self.params.get("arm") if arm is None else arm),
            "seed": default_seed if seed is None else limits.validate_integer("seed", seed),
            "endpoint": to_label_text(self.params.get("endpoint") if endpoint is None else endpoint),
        }

    def resolve_split(self, name: str, context_key: str) -> str:
        """Check that this job may use the data split `name`, and return the name of the split to use for it.

        That is `name` itself, except in a rehearsal, where a development split replaces each held-out one.

        Args:
            context_key: The entry of `self.context` that lists the permitted held-out splits: "opens" for
                reading a split, or "exposed" for recording outputs on it.

        Raises:
            SealedError: The split is held out, and is not in that list.
            InputError: There is no such split.
        """
        if name in self.order.held_out:
            if name not in self.context.get(context_key, ()):
                raise SealedError(
                    f'split "{name}" of {self.order.study} is sealed, and stage "{self.order.stage}" '
                    "does not open it.\n"
                    f'Use a development split, or move this step to a stage with opens = ["{name}"].'
                )
            return str(self.context.get("stand_ins", {}).get(name, name))
        if name not in (splits := self.context.get("splits", {})):
            raise InputError(
                f'There is no split "{name}". {suggest_name(str(name), [*splits, *self.order.held_out])}'
            )
        return name

    def _reserve_rows(self, count: int) -> None:
        limits.require_within_limit(
            "The number of rows of one job", self._row_count + count, limits.MAX_JOB_ROWS
        )
        self._row_count += count


class EndedJob:
    """A placeholder for the state of a `Job` that is unpickled after the job has ended.

    It lets a user's checkpoint that contains a `Job` still load. Accessing its attributes raises
    `InputError`.
    """

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # pickle and copy probe for optional methods
            raise AttributeError(name)
        raise InputError("This job was unpickled after it had ended. Only its params are available.")


def _unpickled(*_: object) -> EndedJob:
    """Return a placeholder for the job state in a checkpoint that was pickled under Sealbook 0.2.0.

    Those pickles refer to this function by module and name, so neither may change.
    """
    return EndedJob()


def restore_requested_split_name(row: OutputRow) -> OutputRow:
    """Return a copy of the output `row` whose "split" column has the name that the stage's code asked for.

    In a rehearsal, a development split replaces the held-out split that the code asks for, and the row stores
    the held-out name in "stands_for". This moves that name to "split", and removes "stands_for".
    """
    columns = {name: value for name, value in row.items() if name != "stands_for"}
    return columns | {"split": row["stands_for"]} if row.get("stands_for") else columns
