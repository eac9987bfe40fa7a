"""Reads the outputs of upstream jobs, and records each read as provenance of the current job.

Users' checkpoints may hold pickles of these classes, so their module, names and attributes must not change.
"""

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

from numpy.typing import NDArray

from registry import limits
from registry.db.outputs.metrics import list_metric_history
from registry.db.outputs.rows import OutputRow, list_output_rows
from registry.db.studies.jobs import FinishedInput, list_finished_input_jobs, list_finished_jobs_as_inputs
from registry.errors import InputError, suggest_name
from registry.formats import arrays
from registry.formats.values import to_label_text
from registry.job import exposure, files, kinds, specs
from registry.job.kinds import OutputKind
from registry.job.outputs import trials
from registry.job.running import RunningJob, restore_requested_split_name
from registry.model.states import Status
from registry.store.file_listing import FileListing

# The context key for the input job IDs of a job that `sealbook debug` runs, since that job is not registered.
DEBUG_INPUTS_KEY = "inputs"


class Point(NamedTuple):
    """One logged value of a metric, as `Input.history` returns it.

    Attributes:
        step: The step that was passed to `Job.log`, or None.
        value: The value, which may be NaN or infinite. None means undefined.
    """

    step: int | None
    value: float | None


class Input:
    """A finished upstream job, from `Job.input` or `Job.inputs`, whose outputs can be read.

    Attributes:
        job_id: The job's ID in the registry.
        stage: The name of its stage.
        params: Its parameters.
        status: "done" or "diverged".
    """

    def __init__(self, job_state: RunningJob, row: FinishedInput) -> None:
        self.job_id: int = row.id
        self.stage: str = row.stage
        self.params: dict[str, Any] = json.loads(row.params)
        self.status: str = row.status.value
        self._reader, self._context = job_state, row.context
        self._defaults = {"stage": row.stage, "arm": row.arm, "seed": row.seed}
        self._stored: dict[OutputKind, list[OutputRow]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached rows when pickling. A child process reads them again."""
        return vars(self) | {"_stored": {}}

    def __repr__(self) -> str:
        return f"Input({self.stage}, {self.params}, {self.status})"

    @property
    def saved(self) -> list[str]:
        """The names under which the upstream job stored arrays with `Job.save`.

        Pass one of these names to `Input.load` to read the arrays.
        """
        return [row["name"] for row in self._load_rows(kinds.ARTIFACT)]

    def load(self, name: str) -> arrays.Arrays:
        """Load arrays that the upstream job stored with `Job.save`.

        Args:
            name: The name that was passed to `Job.save`. If nothing was saved under this name, the weights of
                the model checkpoint with this name are loaded instead.

        Returns:
            The arrays by name.

        Raises:
            InputError: `name` matches neither saved arrays nor exactly one checkpoint.
        """
        limits.validate_text("An artifact's name", name)
        if name not in self.saved:
            endpoints = [row["endpoint"] for row in self._load_rows(kinds.CHECKPOINT)]
            if name in endpoints:
                return self.weights(name)
            raise InputError(
                f'{self._describe_job()} saved no "{name}". {suggest_name(name, [*self.saved, *endpoints])}'
            )
        return self._load_arrays("arrays", name, self._get_unique_value(kinds.ARTIFACT, "sha256", name=name))

    @property
    def files(self) -> list[str]:
        """The names under which the upstream job stored files and directories with `Job.file`.

        Pass one of these names to `Input.file` to get a copy.
        """
        return list(dict.fromkeys(row["name"] for row in self._load_rows(kinds.FILE)))

    def file(self, name: str) -> Path:
        """Copy a file or directory that the job stored with `Job.file`.

        Args:
            name: The name under which it was stored.

        Returns:
            The path of a new copy, which may be edited, and is removed when the current job ends.

        Raises:
            InputError: The job stored no file with this name.
        """
        limits.validate_text("A file's name", name)
        if not (rows := [row for row in self._load_rows(kinds.FILE) if row["name"] == name]):
            suggestion = suggest_name(str(name), self.files)
            raise InputError.quoting(
                f"{self._describe_job()} stored no such file", f' as "{name}". {suggestion}', ""
            )
        self._reader.record_read(self.job_id, "file", name)
        return files.copy_stored_file(self._reader, name, FileListing.from_rows(rows))

    def weights(self, endpoint: str, *, arm: str | None = None, seed: int | None = None) -> arrays.Arrays:
        """Load the model weights that the upstream job stored with `Job.checkpoint`.

        Args:
            endpoint: The checkpoint's name, such as "last" or "best".
            arm: Its experimental condition, needed only if several checkpoints match.
            seed: Its seed, needed only if several checkpoints match.

        Returns:
            The weights by name.

        Raises:
            InputError: No checkpoint matches, or more than one does.
        """
        digest = self._get_unique_value(kinds.CHECKPOINT, "sha256", endpoint=endpoint, arm=arm, seed=seed)
        return self._load_arrays("checkpoint", endpoint, digest)

    def history(self, name: str) -> list[Point]:
        """Read the values of a metric that the job logged.

        Args:
            name: The metric's name.

        Returns:
            Its `(step, value)` points in the order logged. The list is empty if it was never logged.

        Raises:
            InputError: `name` is not a valid name.
        """
        self._reader.record_read(self.job_id, "metric", limits.validate_name("A metric's name", name))
        self._mark_exposed_if_held_out()
        points = self._reader.registry.db.read_with_retry(
            lambda connection: list_metric_history(connection, self.job_id, name)
        )
        return [Point(point.step, point.logged) for point in points]

    def rows(self, view: str) -> list[dict[str, Any]]:
        """Read the rows that the upstream job recorded, from one of the registry's public SQL views.

        Args:
            view: The view's name, such as "metrics" or "results".

        Returns:
            One dict for each row, with JSON columns parsed.

        Raises:
            InputError: `view` is not a view of job outputs.
        """
        limits.validate_text("The name of a view", view)
        if (kind := kinds.BY_VIEW.get(view)) is None:
            raise InputError(f'A job has no rows in "{view}". {suggest_name(view, kinds.BY_VIEW)}')
        self._reader.record_read(self.job_id, "rows", view)
        rows = (
            trials.add_trial_numbers(self._load_rows(kind)) if kind is kinds.TRIAL else self._load_rows(kind)
        )
        return [self._defaults | _parse_json_columns(kind, row) for row in rows]

    @cached_property
    def policies(self) -> Mapping[str, Any]:
        """The policies of the upstream job by name. A policy is a recorded choice, such as a threshold.

        If the job recorded several policies with the same name, use `policy` to select one.
        """
        return _Policies(self, [row["name"] for row in self._load_rows(kinds.POLICY)])

    def policy(
        self, name: str, *, arm: str | None = None, seed: int | None = None, endpoint: str | None = None
    ) -> Any:
        """Read a policy (a recorded choice, such as a threshold) from `Job.policy` or `Job.certify`.

        Args:
            name: The policy's name.
            arm: Its experimental condition, needed only if several policies match.
            seed: Its seed, needed only if several policies match.
            endpoint: The name of its checkpoint, needed only if several policies match.

        Returns:
            The policy's value, parsed from JSON.

        Raises:
            InputError: No policy matches, or more than one does.
        """
        spec = self._get_unique_value(kinds.POLICY, "spec", name=name, arm=arm, seed=seed, endpoint=endpoint)
        self._record_read("policy", name)
        return specs.parse_spec(spec)

    def mask_arrays(
        self,
        split: str,
        *,
        scope: str = "branches",
        arm: str | None = None,
        seed: int | None = None,
        endpoint: str | None = None,
    ) -> arrays.Arrays:
        """Load the per-example arrays that the upstream job passed to `Job.mask_outcomes`.

        They hold a network's predictions under several masks, each of which selects the parts of it that run.

        Args:
            split: The name of the data split.
            scope: What the bits of a mask select: "branches" or "layers".
            arm: The experimental condition, needed only if several records match.
            seed: The seed, needed only if several records match.
            endpoint: The checkpoint's name, needed only if several records match.

        Returns:
            The arrays "masks", "labels" and "predictions". If they were recorded, also "ce" (the
            cross-entropy) and "reference" (a baseline's predictions).

        Raises:
            InputError: No record matches, or more than one does.
        """
        filters = {"split": split, "scope": scope, "arm": arm, "seed": seed, "endpoint": endpoint}
        return self._load_arrays(
            "mask_outcomes", split, self._get_unique_value(kinds.MASK_OUTCOME, "arrays_sha256", **filters)
        )

    def policy_arrays(
        self,
        name: str,
        split: str,
        *,
        arm: str | None = None,
        seed: int | None = None,
        endpoint: str | None = None,
    ) -> arrays.Arrays:
        """Load the per-example arrays that the upstream job passed to `Job.policy_outcome`.

        Args:
            name: The name of the policy (a recorded choice, such as a threshold) that was evaluated.
            split: The name of the data split.
            arm: The experimental condition, needed only if several records match.
            seed: The seed, needed only if several records match.
            endpoint: The checkpoint's name, needed only if several records match.

        Returns:
            The arrays "labels", "predictions" and "cost". If they were recorded, also "ce" (the
            cross-entropy), "reference" (a baseline's predictions) and the arrays passed as `extra`.

        Raises:
            InputError: No record matches, or more than one does.
        """
        filters = {"name": name, "split": split, "arm": arm, "seed": seed, "endpoint": endpoint}
        digest = self._get_unique_value(kinds.POLICY_OUTCOME, "arrays_sha256", **filters)
        return self._load_arrays("policy_outcome", f"{name} on {split}", digest)

    def scores(
        self,
        split: str,
        name: str,
        *,
        arm: str | None = None,
        seed: int | None = None,
        endpoint: str | None = None,
    ) -> NDArray[Any]:
        """Load one column of per-example scores that the upstream job recorded with `Job.scores`.

        Args:
            split: The name of the data split.
            name: The column's name.
            arm: The experimental condition, needed only if several columns match.
            seed: The seed, needed only if several columns match.
            endpoint: The checkpoint's name, needed only if several columns match.

        Returns:
            One entry for each example, in the split's order.

        Raises:
            InputError: No column matches, or more than one does.
        """
        filters = {"name": name, "split": split, "arm": arm, "seed": seed, "endpoint": endpoint}
        digest = self._get_unique_value(kinds.SCORE, "arrays_sha256", **filters)
        return self._load_arrays("scores", f"{name} on {split}", digest)["values"]

    def _load_arrays(self, kind: str, name: str, digest: str) -> arrays.Arrays:
        self._record_read(kind, name)
        return arrays.decode_arrays(self._reader.registry.store.get_buffer(digest))

    def _record_read(self, kind: str, name: object) -> None:
        """Record, as provenance, that the current job read one output of this upstream job.

        Args:
            kind: The type of the output, such as "checkpoint".
            name: The output's name. A number is converted to text, because the database column is text.
        """
        text = name if isinstance(name, str) else to_label_text(name)
        limits.validate_text(f"The name of an input's {kind}", text)
        self._reader.record_read(self.job_id, kind, cast(str, text))

    def _get_unique_value(self, kind: OutputKind, column: str, **filters: Any) -> Any:
        filters = {key: value for key, value in filters.items() if value is not None}
        expected = {key: value if key == "seed" else to_label_text(value) for key, value in filters.items()}
        matches = [row for row in self._load_rows(kind) if all(row[key] == expected[key] for key in expected)]
        if len({(row[column], row.get("arm"), row.get("seed"), row.get("endpoint")) for row in matches}) == 1:
            return matches[0][column]
        description = (
            f"{kind.table.name} with {', '.join(f'{key} {value}' for key, value in filters.items())}"
        )
        if matches:
            raise InputError(
                f"{self._describe_job()} has more than one {description}. Name its arm, seed or endpoint."
            )
        raise InputError(f"{self._describe_job()} has no {description}.")

    def _load_rows(self, kind: OutputKind) -> list[OutputRow]:
        if kind not in self._stored:
            self._mark_exposed_if_held_out()
            rows = self._reader.registry.db.read_with_retry(
                lambda connection: list_output_rows(connection, kind.table, self.job_id)
            )
            self._stored[kind] = [_drop_ledger_columns(restore_requested_split_name(row)) for row in rows]
        return self._stored[kind]

    def _mark_exposed_if_held_out(self) -> None:
        """Mark the current job as having accessed held-out data, if this upstream job had such access.

        An upstream job of a rehearsal does not count, because it used development data instead.
        """
        context = json.loads(self._context)
        if "exposed" in context and "stand_ins" not in context:
            exposure.mark_exposed(self._reader.attempt_path)

    def _describe_job(self) -> str:
        return (
            f'The {"diverged " * (self.status == Status.DIVERGED)}job {self.job_id} of stage "{self.stage}"'
        )


class _Policies(Mapping[str, Any]):
    def __init__(self, source: Input, names: list[str]) -> None:
        self._source, self._names = source, dict.fromkeys(names)

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._source.policy(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<policies {', '.join(self._names)}>"


def list_inputs(job_state: RunningJob, stage: str) -> list[Input]:
    """Return the finished jobs of the stage named `stage` that the running job `job_state` depends on.

    Raises:
        InputError: The running job's own stage does not list `stage` among its dependencies (`needs`).
    """
    debug_input_ids = job_state.context.get(DEBUG_INPUTS_KEY)
    upstream = job_state.registry.db.read_with_retry(
        lambda connection: (
            list_finished_input_jobs(connection, job_state.job_id)
            if debug_input_ids is None
            else list_finished_jobs_as_inputs(connection, debug_input_ids)
        )
    )
    if stage_inputs := [Input(job_state, row) for row in upstream if row.stage == stage]:
        return stage_inputs
    suggestion = suggest_name(stage, {row.stage for row in upstream})
    raise InputError(f'Stage "{job_state.order.stage}" does not list "{stage}" in its needs. {suggestion}')


def _drop_ledger_columns(row: OutputRow) -> OutputRow:
    if "id" in row:
        row["result_id"] = row.pop("id")
    del row["event"], row["seq"]
    return row


def _parse_json_columns(kind: OutputKind, row: OutputRow) -> OutputRow:
    parsed = {key: specs.parse_spec(value) if key in kind.json else value for key, value in row.items()}
    if "by_seed" in parsed:
        parsed["by_seed"] = {int(seed): value for seed, value in parsed["by_seed"].items()}
    return parsed
