"""Collect values measured on individual checkpoints, and record them as results aggregated over seeds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, Literal

from analyses.layerdrop.stages.states import ENDPOINTS, State, get_planned_states
from analyses.layerdrop.values import Undefined, Value, subtract_values
from sealbook import Job

CONTROL = "residual"

type Sign = Literal["positive", "negative"]
type Label = str | int | float
type Labels = tuple[tuple[str, Label], ...]


class ResultCollector:
    """A buffer of values measured on individual checkpoints, which it records as results over seeds.

    Each result lists every planned seed. A run that diverged therefore appears as a missing value, and
    differences between training methods stay paired by seed.
    """

    def __init__(self, job: Job, endpoints: Sequence[str] = ENDPOINTS) -> None:
        self._job = job
        self._values: dict[tuple[str, Labels], dict[State, Value]] = defaultdict(dict)
        self._measured: set[State] = set()
        self._groups: dict[tuple[str, str], list[State]] = defaultdict(list)
        for state in sorted(get_planned_states(job)):
            if state.endpoint in endpoints:
                self._groups[state.arm, state.endpoint].append(state)

    def add_value(self, state: State, name: str, value: Value, **labels: Label) -> None:
        """Store `value`, measured on the checkpoint `state`, for the result `name` with these `labels`."""
        self._values[name, tuple(labels.items())][state] = value
        self._measured.add(state)

    def add_fields(self, state: State, prefix: str, record: Any, **labels: Label) -> None:
        """Store each field of the dataclass `record` as the result `PREFIX_FIELD` of checkpoint `state`."""
        for field in fields(record):
            self.add_value(state, f"{prefix}_{field.name}", getattr(record, field.name), **labels)

    def add_fields_with_quantity_label(self, state: State, name: str, record: Any, **labels: Label) -> None:
        """Store each field of the dataclass `record` as a value of `state` for the single result `name`.

        The field's name becomes the value of the label `quantity`.
        """
        for field in fields(record):
            self.add_value(state, name, getattr(record, field.name), **labels, quantity=field.name)

    def write_results(self, predicted: Mapping[str, Sign] | None = None) -> None:
        """Record all stored values as the job's results, aggregated over seeds.

        There is one result for each name, set of labels, training method (arm) and kind of checkpoint
        (endpoint).

        Args:
            predicted: The sign that the study's hypotheses predict, by result name.
        """
        for name, labels in list(self._values):
            for group in self._groups:
                self._record_result(
                    name,
                    group,
                    labels,
                    self._get_values_by_seed(name, labels, group),
                    (predicted or {}).get(name),
                )

    def write_differences_from_control(self, name: str, predicted: Sign | None = None) -> None:
        """Record how each training method differs from the control method in the stored values of `name`.

        The control method is "residual". Its value is subtracted seed by seed, and the differences are
        recorded as the result `NAME_contrast`.

        Args:
            predicted: The sign of the difference that the study's hypothesis predicts. It applies only to the
                stochastic depth methods, whose names start with `sd_`.
        """
        for group in self._groups:
            if group[0] != CONTROL:
                sign = predicted if group[0].startswith("sd_") else None
                self._record_result(
                    f"{name}_contrast", group, (), self._compute_contrasts_by_seed(name, group), sign
                )

    def write_primary_result(
        self, headline: str, name: str, predicted: Sign, *, contrast: bool = False, **labels: Label
    ) -> None:
        """Record the stored values of `name` as a hypothesis's primary result, under the name `headline`.

        Only the best-validation checkpoints of one training method are used. The job's parameter "headline"
        names that method.

        Args:
            predicted: The sign that the hypothesis predicts.
            contrast: Whether to subtract the control method's values, seed by seed.
            labels: The labels that the values were stored with.
        """
        group = (self._job.params["headline"], "selected")
        if group not in self._groups:
            self._job.result(
                headline, {}, note=f"the headline arm, {group[0]}, is not among this stage's arms"
            )
        elif contrast:
            self._record_result(headline, group, (), self._compute_contrasts_by_seed(name, group), predicted)
        else:
            self._record_result(
                headline, group, (), self._get_values_by_seed(name, tuple(labels.items()), group), predicted
            )

    def _get_value(self, name: str, labels: Labels, state: State) -> Value:
        # A measured state can lack a value that others have: its margin bins may have merged into fewer.
        reason = (
            "this state has no such value" if state in self._measured else f"no finished run of {state.arm}"
        )
        return self._values.get((name, labels), {}).get(state, Undefined(reason))

    def _get_values_by_seed(self, name: str, labels: Labels, group: tuple[str, str]) -> dict[int, Value]:
        return {state.seed: self._get_value(name, labels, state) for state in self._groups[group]}

    def _compute_contrasts_by_seed(self, name: str, group: tuple[str, str]) -> dict[int, Value]:
        return {
            state.seed: subtract_values(
                self._get_value(name, (), state), self._get_value(name, (), replace(state, arm=CONTROL))
            )
            for state in self._groups[group]
        }

    def _record_result(
        self,
        name: str,
        group: tuple[str, str],
        labels: Labels,
        values: dict[int, Value],
        predicted: Sign | None,
    ) -> None:
        undefined_reasons = [
            f"seed {seed}: {value.reason}" for seed, value in values.items() if isinstance(value, Undefined)
        ]
        self._job.result(
            name,
            {seed: None if isinstance(value, Undefined) else float(value) for seed, value in values.items()},
            {"arm": group[0], "endpoint": group[1], **dict(labels)},
            predicted=predicted,
            note="; ".join(undefined_reasons) or None,
        )
