"""`Job`, the object passed to a stage function. What it records is committed atomically when the job ends.

Users' checkpoints may hold a pickled `Job`, so its module, name and attributes must not change.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from numpy import iterable as is_iterable
from numpy.typing import ArrayLike

from registry import limits
from registry.errors import InputError, RefusedError
from registry.formats.arrays import Arrays
from registry.formats.values import to_json_text
from registry.job import exposure, files, inputs, kinds, resuming, splits
from registry.job.inputs import Input
from registry.job.outputs import outcomes, scores, trials
from registry.job.running import RunningJob
from registry.job.values import serialize_labels, to_optional_float
from registry.model.order import DeviceSlot
from registry.stats.intervals import drop_overflowing_bounds, interval
from registry.stats.outcomes import Reference


class Diverged(BaseException):
    """Raised by `Job.diverged` to end the stage function.

    It derives from `BaseException`, so that `except Exception` does not catch it.
    """


class Job:
    """The object through which a stage function reads its inputs and records its outputs.

    A job is one stage run with one combination of parameter values.

    Many methods label what they record with `arm` (the experimental condition), `seed` and `endpoint` (the
    checkpoint's name). Each label defaults to the job's parameter of the same name. A method that records
    raises `RefusedError` if the job has already ended, or if a name or text contains a secret, such as an API
    token.

    Attributes:
        params: The job's values from the stage's parameter grid, merged over the stage's fixed `params`.
        device: The device to compute on, such as "cpu" or "cuda:0".
        hardware: A description of that device.
        together: How many jobs the stage runs in one call of its function, or None if it runs them one by
            one.
    """

    def __init__(self, job_state: RunningJob, device_slot: DeviceSlot) -> None:
        self.params: dict[str, Any] = dict(job_state.params)
        self.device: str = device_slot.device
        self.hardware: str = device_slot.hardware
        self.together: int | None = job_state.order.together
        self._running = job_state
        self._inputs: dict[str, list[Input]] = {}
        self._metric_names: set[str] = set()
        self._file_names: set[str] = set()

    def split(self, name: str) -> Arrays:
        """Load one split of the study's data, such as "train".

        In a rehearsal, the name of a held-out split loads the development split that replaces it.

        Args:
            name: The split's name.

        Returns:
            The split's arrays by column name. A column that was declared as `Files` holds the files' paths.

        Raises:
            SealedError: The split is held out, and this stage does not list it in `opens`.
            InputError: There is no such split, or its files are missing or have changed.
        """
        limits.validate_text("The name of a split", name)
        resolved_name = self._running.resolve_split(name, "opens")
        self._running.record_read(None, "split", resolved_name)
        if resolved_name in self._running.order.held_out:
            exposure.mark_exposed(self._running.attempt_path, resolved_name)
        return splits.load_job_split(self._running, resolved_name)

    def inputs(self, stage: str) -> list[Input]:
        """Return the jobs of an upstream stage that this job depends on.

        They are the jobs whose values equal this job's for every grid parameter that both stages have.

        Args:
            stage: The name of a stage that this job's stage lists as a dependency in `needs`.

        Returns:
            The finished upstream jobs.

        Raises:
            InputError: `stage` is not in `needs`.
        """
        limits.validate_text("The name of a stage", stage)
        if stage not in self._inputs:
            self._inputs[stage] = inputs.list_inputs(self._running, stage)
        return list(self._inputs[stage])

    def input(self, stage: str) -> Input:
        """Return the single job of an upstream stage that this job depends on.

        Args:
            stage: The name of a stage that this job's stage lists as a dependency in `needs`.

        Returns:
            The finished upstream job.

        Raises:
            InputError: `stage` is not in `needs`, or this job depends on several jobs of that stage.
        """
        if len(stage_inputs := self.inputs(stage)) > 1:
            raise InputError(
                f'This job has {len(stage_inputs)} inputs from "{stage}". Use job.inputs("{stage}").'
            )
        return stage_inputs[0]

    def log(self, values: Mapping[str, float | None], step: int | None = None) -> None:
        """Record metric values, such as the training loss at one step.

        Args:
            values: The values by metric name. Besides finite numbers, a value may be NaN, positive or
                negative infinity, or None (undefined). Each of these is preserved.
            step: The training step or epoch, if any.

        Raises:
            InputError: `values` is not a dict of single numbers with valid names, or `step` is not an
                integer.
        """
        if not isinstance(values, Mapping):
            raise InputError('job.log takes a dict, such as job.log({"loss": 0.3}, step=1).')
        checked_step = None if step is None else limits.validate_integer("step", step)
        names = tuple(values)
        if not self._metric_names.issuperset(names):
            new_names = [limits.validate_name("A metric name", name) for name in names]
            self._running.require_no_secrets(new_names, "metric name")
            self._metric_names.update(new_names)
        numbers = [
            v if type(v) is float else to_optional_float(f'Metric "{name}"', v) for name, v in values.items()
        ]
        self._running.log(names, checked_step, numbers)

    def trial(self, params: Mapping[str, Any], values: Mapping[str, float | None]) -> None:
        """Record one trial of a hyperparameter search that runs inside this job.

        Args:
            params: The trial's parameters, which must be serializable as JSON.
            values: Its objective values by name. A pruned or failed trial has none, or None for each.

        Raises:
            InputError: `params` or `values` is not such a dict.
        """
        trials.record_trial(self._running, params, values)

    def progress(self, fraction: float) -> None:
        """Report the job's progress, for progress bars.

        Args:
            fraction: The fraction that is complete. It is clipped to the range from 0 to 1.

        Raises:
            InputError: `fraction` is not a number.
        """
        checked = to_optional_float("The fraction given to job.progress", fraction)
        self._running.note("progress", min(1.0, max(0.0, checked or 0.0)))

    def engine(self, name: str) -> None:
        """Record which implementation, such as a particular GPU kernel, computes this attempt.

        Args:
            name: The implementation's name.

        Raises:
            InputError: `name` is not a valid name.
        """
        self._running.note("engine", self._redact_secrets(limits.validate_name("The engine's name", name)))

    @property
    def workdir(self) -> Path:
        """The job's private directory.

        It starts empty, or with the files of the snapshot from which the job resumed.
        """
        return resuming.prepare_workdir(self._running)

    @property
    def resumed(self) -> bool:
        """Whether this attempt continues from a snapshot that an earlier attempt saved with `snapshot`.

        If so, the files in `workdir` and the rows recorded up to that snapshot have been restored.
        """
        return resuming.ensure_snapshot_restored(self._running)

    def snapshot(self) -> None:
        """Store `workdir` and the rows recorded so far, as a snapshot from which the job can resume.

        The next attempt resumes from it if this one does not finish. Under `sealbook debug` it does nothing.

        Raises:
            SealbookError: The attempt's lease has ended, or the snapshot cannot be written.
        """
        resuming.write_snapshot(self._running)

    def save(self, name: str, arrays: Mapping[str, Any]) -> None:
        """Store named arrays, which a downstream job can read with `Input.load`.

        Args:
            name: The artifact's name, unique within the job.
            arrays: A dict of arrays or tensors, which may be nested.

        Raises:
            InputError: `name` is invalid or already recorded, or a value cannot be stored as an array.
        """
        row = {"name": limits.validate_name("An artifact's name", name)}
        self._running.add(kinds.ARTIFACT, [row | {"sha256": files.store_arrays(self._running, arrays)}])

    def file(self, name: str, path_or_bytes: files.Content) -> None:
        """Store a file, a directory or bytes, which `Input.file` or the command `sealbook get` can retrieve.

        Args:
            name: A name that is unique within the job, such as "model" or "figures/loss.png".
            path_or_bytes: The path of a file or directory, which is stored as it is now, or the content
                itself.

        Raises:
            InputError: `name` is invalid or already recorded, or the path is unreadable or changes meanwhile.
            RefusedError: The path is named like a credential or belongs to the registry, or the file has a
                secret that cannot be redacted.
        """
        files.record_file(self._running, name, path_or_bytes, self._file_names)

    def checkpoint(
        self,
        endpoint: str,
        weights: Mapping[str, Any],
        *,
        epoch: int | None = None,
        arm: str | None = None,
        seed: int | None = None,
    ) -> None:
        """Store model weights as a safetensors file, which a downstream job can read with `Input.weights`.

        Args:
            endpoint: The name of this point in training, such as "last" or "best".
            weights: A dict of arrays or tensors, such as a `state_dict`.
            epoch: The epoch at which the weights were taken, if any.
            arm: The experimental condition that they belong to.
            seed: The seed that they belong to.

        Raises:
            InputError: An argument is invalid, or the job has a checkpoint with this arm, seed and endpoint.
        """
        state = self._running.resolve_model_label_columns(
            arm, seed, limits.validate_name("A checkpoint's endpoint", endpoint)
        )
        row = {**state, "epoch": None if epoch is None else limits.validate_integer("epoch", epoch)}
        self._running.add(kinds.CHECKPOINT, [row | {"sha256": files.store_arrays(self._running, weights)}])

    def scores(
        self,
        split: str,
        columns: Mapping[str, ArrayLike],
        *,
        arm: str | None = None,
        seed: int | None = None,
        endpoint: str | None = None,
    ) -> None:
        """Record per-example scores on a data split, from which the verdicts on claims are computed.

        Args:
            split: The split's name.
            columns: A dict or data frame of numbers or text, with one entry for each example, in the split's
                order.
            arm: The experimental condition that was scored.
            seed: The seed that was scored.
            endpoint: The name of the checkpoint that was scored.

        Raises:
            InputError: There is no such split, or a column has the wrong length or is already recorded.
            SealedError: The split is held out, and this stage has no access to it.
        """
        scores.record_scores(
            self._running, split, columns, self._running.resolve_model_label_columns(arm, seed, endpoint)
        )

    def mask_outcomes(
        self,
        split: str,
        *,
        masks: ArrayLike,
        labels: ArrayLike,
        predictions: ArrayLike,
        ce: ArrayLike | None = None,
        macs: ArrayLike | None = None,
        reference: Reference | None = None,
        scope: str = "branches",
        arm: str | None = None,
        seed: int | None = None,
        endpoint: str | None = None,
    ) -> None:
        """Record a classifier's predictions under several masks, with metrics per mask and per class.

        A mask is an integer whose bits select the parts of the network that run.

        Args:
            split: The name of the data split.
            masks: The masks, as non-negative integers.
            labels: The true class of each example, numbered from 0.
            predictions: The predicted classes, with the shape [masks, examples]. A prediction of -1 abstains.
            ce: The cross-entropy, with the shape [masks, examples].
            macs: The number of multiply-accumulate operations under each mask.
            reference: A baseline's predictions. With them, the metrics count the examples that only the
                baseline gets right ("harmed") and those that only the masked network gets right ("repaired").
            scope: What a mask's bits select: "branches" (4 bits) or "layers" (6 bits).
            arm: The experimental condition that was evaluated.
            seed: The seed that was evaluated.
            endpoint: The name of the checkpoint that was evaluated.

        Raises:
            InputError: An argument has the wrong shape or values, or the same predictions are already
                recorded.
            SealedError: The split is held out, and this stage has no access to it.
        """
        arguments = {"masks": masks, "labels": labels, "predictions": predictions, "ce": ce, "macs": macs}
        state = self._running.resolve_model_label_columns(arm, seed, endpoint)
        outcomes.record_mask_outcomes(self._running, split, state, scope, arguments, reference)

    def policy(
        self,
        name: str,
        spec: Any,
        *,
        arm: str | None = None,
        seed: int | None = None,
        endpoint: str | None = None,
    ) -> None:
        """Record a policy: a choice, such as a decision threshold, that cannot change after the freeze.

        Args:
            name: The policy's name.
            spec: The choice, as any value that is serializable as JSON.
            arm: The experimental condition that it applies to.
            seed: The seed that it applies to.
            endpoint: The name of the checkpoint that it applies to.

        Raises:
            InputError: `spec` is not serializable or has the key "certificate", or the policy is already
                recorded.
            RefusedError: This stage runs after the freeze.
        """
        if isinstance(spec, Mapping) and "certificate" in spec:
            raise InputError('Only job.certify can put a "certificate" in a policy.')
        self._add_policy(name, spec, self._running.resolve_model_label_columns(arm, seed, endpoint))

    def certify(
        self,
        name: str,
        order: Input,
        policy: str,
        *,
        harmed: Sequence[int] | Mapping[str, Sequence[int]],
        repaired: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
        answered: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
        costs: Sequence[float] | None = None,
        arm: str | None = None,
        seed: int | None = None,
        endpoint: str | None = None,
    ) -> dict[str, Any]:
        """Test candidate prediction rules against a risk limit, and record the cheapest one that passes.

        A risk is a rate of errors. The stage's `certifies` setting declares its upper limit, the loss that
        defines it, and the data split to test on. The chosen rule is recorded as a policy, which is a named
        choice that later stages can read. If no candidate passes, the fallback rule is recorded instead.

        `harmed`, `repaired` and `answered` are lists with one count of that split's examples for each
        candidate. If `certifies` declares several `risks`, pass each as `{risk_name: [...]}`, and count only
        the examples to which that risk applies.

        Args:
            name: The name of the new policy.
            order: The upstream job that recorded the candidates with `Job.policy`. They are tested in the
                order in which it listed them.
            policy: The name under which that job recorded the candidates. The recorded value must have the
                form `{"candidates": [rule, ...], "fallback": rule}`.
            harmed: The counts of examples that the candidate gets wrong and a baseline gets right. If the
                loss is "error", the counts of wrong answers instead.
            repaired: The counts of examples that the candidate gets right and the baseline gets wrong.
                Required if the loss is "net".
            answered: The counts of examples on which the candidate does not abstain. Required if the loss is
                "error".
            costs: The cost of each candidate. If None, each candidate counts as cheaper than the previous
                one.
            arm: The experimental condition of both the upstream policy and the new one.
            seed: The seed of both policies.
            endpoint: The checkpoint name of both policies.

        Returns:
            The chosen rule, with the details of the test under the key "certificate".

        Raises:
            InputError: The stage declares no `certifies`, or the candidates, counts or costs are malformed.
            RefusedError: An upstream job used the examples of the tested split, or this stage runs after the
                freeze.
        """
        from registry.job.outputs import certificates

        state = self._running.resolve_model_label_columns(arm, seed, endpoint)
        plan = order.policy(policy, arm=arm, seed=seed, endpoint=endpoint)
        counts = {"harmed": harmed, "repaired": repaired, "answered": answered}
        spec, row, risks = certificates.issue_certificate(self._running, plan, counts, costs)
        self._add_policy(name, spec, state)
        self._running.add(kinds.CERTIFICATE, [{"name": name, **state, **row}])
        if risks:
            self._running.add(
                kinds.CERTIFIED_RISK, [{"name": name, **state, **risk_row} for risk_row in risks]
            )
        return spec

    def policy_outcome(
        self,
        name: str,
        split: str,
        *,
        labels: ArrayLike,
        predictions: ArrayLike,
        cost: ArrayLike = 1.0,
        ce: ArrayLike | None = None,
        reference: Reference | None = None,
        extra: Mapping[str, Any] | None = None,
        arm: str | None = None,
        seed: int | None = None,
        endpoint: str | None = None,
    ) -> None:
        """Record a classifier's per-example predictions under a policy, such as a threshold, on a data split.

        Args:
            name: The policy's name.
            split: The split's name.
            labels: The true class of each example, numbered from 0.
            predictions: The predicted class of each example. A prediction of -1 abstains.
            cost: The compute cost as a fraction of the full model's, as one number or one for each example.
            ce: The cross-entropy of each example.
            reference: A baseline's predictions. With them, the metrics count the examples that only the
                baseline gets right ("harmed") and those that only `predictions` gets right ("repaired").
            extra: Further arrays to store, by name.
            arm: The experimental condition that was evaluated.
            seed: The seed that was evaluated.
            endpoint: The name of the checkpoint that was evaluated.

        Raises:
            InputError: An argument has the wrong shape or values, or the same predictions are already
                recorded.
            SealedError: The split is held out, and this stage has no access to it.
        """
        arguments = {"labels": labels, "predictions": predictions, "cost": cost, "ce": ce}
        state = self._running.resolve_model_label_columns(arm, seed, endpoint)
        outcomes.record_policy_outcome(self._running, name, split, state, arguments, reference, extra)

    def timing(
        self,
        name: str,
        seconds: Sequence[float],
        *,
        items: int = 1,
        labels: Mapping[str, Any] | None = None,
        arm: str | None = None,
        seed: int | None = None,
        endpoint: str | None = None,
    ) -> None:
        """Record the durations of a benchmark's repeated passes. The stage must declare `timed = true`.

        Args:
            name: The timing's name.
            seconds: The raw duration of each pass.
            items: The number of items that each pass processed.
            labels: A dict, serializable as JSON, that distinguishes timings with the same name.
            arm: The experimental condition that was timed.
            seed: The seed that was timed.
            endpoint: The name of the checkpoint that was timed.

        Raises:
            InputError: The stage is not timed, a duration is negative or not finite, or the timing is already
                recorded.
        """
        if not self._running.order.timed:
            raise InputError(f'Stage "{self._running.order.stage}" needs timed = true to record timings.')
        if not is_iterable(seconds):
            raise InputError(f'Timing "{name}" takes a list of seconds, not {type(seconds).__name__}.')
        passes = [to_optional_float(f'Timing "{name}"', value) for value in seconds]
        if not all(value is not None and 0 <= value < math.inf for value in passes):
            raise InputError(f'Timing "{name}" must be finite seconds, 0 or more.')
        row: dict[str, Any] = {
            "name": limits.validate_name("A timing's name", name),
            "labels": serialize_labels(labels),
        }
        row |= self._running.resolve_model_label_columns(arm, seed, endpoint)
        row |= {"items": limits.validate_integer("items", items), "hardware": self.hardware}
        self._running.add(kinds.TIMING, (row | {"pass_index": i, "seconds": s} for i, s in enumerate(passes)))

    def result(
        self,
        name: str,
        by_seed: Mapping[int, float | None],
        labels: Mapping[str, Any] | None = None,
        *,
        predicted: Literal["positive", "negative"] | None = None,
        note: str | None = None,
    ) -> None:
        """Record a named result that has one value for each seed, with the mean and its 95% t interval.

        The interval covers only the variation between seeds.

        Args:
            name: The result's name.
            by_seed: The value of each seed. None and non-finite values count as missing.
            labels: A dict, serializable as JSON, that distinguishes results with the same name.
            predicted: The sign that the hypothesis predicts for the mean: "positive" or "negative". If it is
                passed, the result gets a verdict, which is "incomplete" if any seed's value is missing.
            note: Text to store with the result.

        Raises:
            InputError: An argument is invalid, or the result is already recorded.
        """
        description = f'Result "{limits.validate_name("A result name", name)}"'
        if not isinstance(by_seed, Mapping):
            raise InputError(f"{description} takes a dict of values by seed, such as {{1: 0.93, 2: 0.95}}.")
        if not isinstance(predicted, str | None) or predicted not in (None, "positive", "negative"):
            raise InputError.quoting(
                f'{description}: predicted must be "positive" or "negative"', f", not {predicted!r}"
            )
        numbers = {
            str(limits.validate_integer(f"{description}: a seed", s)): to_optional_float(description, v)
            for s, v in by_seed.items()
        }
        if len(numbers) < len(by_seed):
            raise InputError(f"{description} has two keys for the same seed.")
        values = {seed: v if v is not None and math.isfinite(v) else None for seed, v in numbers.items()}
        seed_interval = drop_overflowing_bounds(interval(values.values()))
        row = {"name": name, "labels": serialize_labels(labels)}
        summary = {
            "by_seed": to_json_text(description, values),
            "estimate": seed_interval.mean,
            "low": seed_interval.low,
            "high": seed_interval.high,
            "n": seed_interval.n,
            "missing": seed_interval.missing,
            "predicted": predicted,
            "incomplete": 1 if predicted and seed_interval.missing else None,
            "note": None
            if note is None
            else self._redact_secrets(limits.validate_text(f"The note of {description}", note)),
        }
        self._running.add(kinds.RESULT, [row | summary])

    def diverged(self, reason: str) -> None:
        """End the job with the final status "diverged", for example because its training loss is NaN.

        What the job has recorded is kept, and later stages can see the status.

        Normally this call does not return. It does return in a stage that runs several jobs in one function
        call (`together`), so that the other jobs can continue.

        Args:
            reason: Why the job diverged.

        Raises:
            InputError: `reason` is not valid text.
        """
        self._running.note("divergence", limits.validate_text("The reason", reason))
        if self.together is None:
            raise Diverged

    def _redact_secrets(self, text: str) -> str:
        return self._running.secrets.get_scanner().redact(text, certain_only=True)

    def _add_policy(self, name: str, spec: Any, state: Mapping[str, Any]) -> None:
        if "exposed" in self._running.context:
            raise RefusedError(
                f'stage "{self._running.order.stage}" comes after the freeze, so it cannot add the policy '
                f'"{name}".\nChoose in a stage that neither opens a held-out split nor needs one that does.'
            )
        text = to_json_text(f'Policy "{limits.validate_name("A policy name", name)}"', spec)
        self._running.add(kinds.POLICY, [{"name": name, **state, "spec": text}])
