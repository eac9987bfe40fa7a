"""The pydantic models that validate a protocol, which is the definition of a study."""

import re
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from registry import limits
from registry.errors import InputError, suggest_name
from registry.formats.hashing import to_canonical_json
from registry.formats.keys import canonicalize_protocol
from registry.formats.values import to_json_text, to_label_text
from registry.model import script

# The key that names an entry of each `[[list]]`.
LABEL_KEY_BY_SECTION = {"stage": "name", "claim": "name", "table": "title"}


def _validate_text(value: str) -> str:
    try:
        return limits.validate_text("the value", value.replace("\r\n", "\n"))
    except InputError as error:
        raise ValueError(str(error)) from None


def _validate_identifier(value: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", value):
        raise ValueError(f'"{value}" is not a usable name: use letters, digits, "-", "_" and "."')
    return value


def _validate_function_reference(value: str) -> str:
    location, _, function = value.rpartition(":")
    if not (function.isidentifier() and (location.endswith(".py") or re.fullmatch(r"\w+(\.\w+)*", location))):
        raise ValueError(f'write "file.py:function" or "package.module:function", not "{value}"')
    return value


def _validate_json_values(values: dict[str, Any]) -> dict[str, Any]:
    for key, value in values.items():
        try:
            to_json_text(f'"{key}"', {key: value})
        except InputError as error:
            raise ValueError(f"{error} Write such a value as text, in quotes.") from None
    return values


def _validate_label(value: object) -> str | None:
    """Convert `value`, the name of an experimental condition or of a checkpoint, to the text that is stored.

    The conversion is needed because the name may come from a job parameter that is a number.
    """
    try:
        return to_label_text(value)
    except (InputError, TypeError, ValueError):
        raise ValueError("write the arm or endpoint exactly as the grid or job.scores gives it") from None


def _validate_grid(grid: dict[str, list[Any]]) -> dict[str, list[Any]]:
    for key, values in grid.items():
        if not values:
            raise ValueError(f'"{key}" has no values')
        if len({to_canonical_json(value) for value in values}) < len(values):
            raise ValueError(f'"{key}" lists a value twice')
    return grid


def _validate_column_filter(among: dict[str, Any]) -> dict[str, Any]:
    for column, value in among.items():
        if not isinstance(value, bool | int | float | str):
            raise ValueError(f'give "{column}" one number or text, as in among = {{ label = 1 }}')
    return dict(sorted(among.items()))


def _validate_risks(risks: dict[str, "Risk"]) -> dict[str, "Risk"]:
    if not risks:
        raise ValueError("name at least one, as in risks = { errors = { alpha = 0.05 } }")
    for name in risks:
        if not re.fullmatch(rf"\w[\w-]{{0,{limits.MAX_NAME_LENGTH - 1}}}", name):
            raise ValueError(f'"{name:.60}" is not a usable name: use letters, digits, "-" and "_"')
    return dict(sorted(risks.items()))


Text = Annotated[str, AfterValidator(_validate_text)]
Name = Annotated[Text, Field(min_length=1, max_length=limits.MAX_NAME_LENGTH)]
Names = Annotated[list[Name], AfterValidator(lambda names: sorted(set(names)))]
Identifier = Annotated[Name, AfterValidator(_validate_identifier)]
Function = Annotated[Text, AfterValidator(_validate_function_reference)]
Values = Annotated[dict[str, Any], AfterValidator(_validate_json_values)]
OpenUnitFraction = Annotated[float, Field(gt=0, lt=1)]
Loss = Literal["harm", "net", "error"]
Label = Annotated[str | None, BeforeValidator(_validate_label)]
Seeds = Annotated[
    list[Annotated[int, Field(gt=-(2**63), lt=2**63)]], AfterValidator(lambda seeds: sorted(set(seeds)))
]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class DataSpec(_Section):
    """The `[data]` section of a study definition: the data loader, its arguments and the held-out splits."""

    load: Function
    held_out: Names = []
    args: Values = {}
    identity: Names = []
    exact: Names = []
    group: Name | None = None
    time: Name | None = None
    seen_before: Text = ""


class Risk(_Section):
    """An upper bound on the loss of a prediction policy, which a statistical test must confirm.

    A prediction policy is a rule for making predictions, such as a decision threshold.

    Attributes:
        alpha: The highest acceptable value of the loss.
        loss: The definition of the loss. "harm" is the fraction of examples that the baseline gets right and
            the policy gets wrong. "net" is "harm" minus the fraction that the policy gets right and the
            baseline gets wrong. "error" is the error rate among the examples on which the policy does not
            abstain.
        among: The column values that select the examples to which the bound applies. Empty means all
            examples.
    """

    alpha: OpenUnitFraction
    loss: Loss = "harm"
    among: Annotated[Values, AfterValidator(_validate_column_filter)] = {}


class Certifies(_Section):
    """A stage's `certifies` setting: the statistical guarantee that its prediction policies must meet.

    A prediction policy is a rule for making predictions, such as a decision threshold. The guarantee is
    tested on the data split `split`, and holds with probability at least 1 - `delta`.

    The guarantee has one of two forms. Either `alpha` is a single upper bound on the loss `loss` over the
    whole split, or `risks` has several named bounds that must all hold.
    """

    split: Name
    alpha: OpenUnitFraction | None = None
    delta: OpenUnitFraction
    loss: Loss = "harm"
    measured_by: Names = []
    risks: Annotated[dict[str, Risk], AfterValidator(_validate_risks)] | None = None

    @model_validator(mode="after")
    def _validate_alpha_or_risks(self) -> Self:
        if self.risks is None and self.alpha is None:
            raise ValueError('"alpha" is missing. Give it, or "risks" with an alpha for each')
        if self.risks is not None and (conflicting_keys := sorted(self.model_fields_set & {"alpha", "loss"})):
            raise ValueError(
                f'each of "risks" has its own "{conflicting_keys[0]}". Remove the one beside them'
            )
        return self

    @model_serializer(mode="wrap")
    def _serialize_applicable_fields(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Serialize this model without `alpha` and `loss` if `risks` is set, or else without `risks`.

        The unused fields are omitted because the result is hashed into each job's identifying key.

        Args:
            dump: Pydantic's default serializer for the model.
        """
        unused = ("alpha", "loss") if self.risks else ("risks",)
        return {key: value for key, value in dump(self).items() if key not in unused}


class Stage(_Section):
    """A `[[stage]]` section of a study definition: a function or script, with its parameters.

    The stage has one job for each combination of the parameter values in `grid`.
    """

    name: Identifier
    run: Function
    args: list[Text] | None = None
    needs: Names = []
    grid: Annotated[
        dict[str, list[Any]], AfterValidator(_validate_json_values), AfterValidator(_validate_grid)
    ] = {}
    params: Values = {}
    opens: Names = []
    files: Names = []
    ignore: Names = []
    timeout: Annotated[float, Field(gt=0, le=limits.MAX_SECONDS)] | None = None
    together: Annotated[int, Field(ge=1, le=limits.MAX_JOBS)] | None = None
    timed: bool = False
    budget: Name | None = None
    certifies: Certifies | None = None

    @model_validator(mode="after")
    def _check_script(self) -> Self:
        if not script.is_script(self.run) and self.args is not None:
            raise ValueError('"args" is for a script, such as run = "train.py". A function has job.params')
        if script.is_script(self.run) and self.together:
            raise ValueError('a script runs one job at a time, so it cannot have "together"')
        script.check_placeholders(self.args or (), self.params, self.grid)
        return self


class Claim(_Section):
    """A `[[claim]]` section of a protocol: a hypothesis about a score, to be tested on a held-out split."""

    name: Identifier
    says: Text = ""
    score: Name
    arm: Label = None
    versus: Label = None
    expect: Literal["higher", "lower", "equivalent"]
    margin: Annotated[float, Field(allow_inf_nan=False)] = 0.0
    split: Name | None = None
    endpoint: Label = None
    seeds: Seeds = []
    statistic: Literal["mean", "rmse", "auc", "macro_f1"] = "mean"
    label: Name | None = None

    @model_validator(mode="after")
    def _validate_field_combinations(self) -> Self:
        if self.versus is not None and self.arm in (None, self.versus):
            raise ValueError('"arm" and "versus" must name two different arms')
        if self.expect == "equivalent" and self.margin <= 0:
            raise ValueError(
                '"equivalent" needs a margin above 0: the largest difference that does not matter'
            )
        if self.statistic != "mean" and self.label is None:
            raise ValueError(f'the statistic "{self.statistic}" needs "label", the column of true values')
        if self.statistic == "mean" and self.label is not None:
            raise ValueError('a mean has no use for "label". Remove it, or name another statistic')
        return self

    @property
    def arms(self) -> list[str | None]:
        """The experimental conditions that the claim concerns: the tested one, then the baseline if any."""
        return [self.arm] if self.versus is None else [self.arm, self.versus]


class TableSpec(_Section):
    """A `[[table]]` section of a protocol: a titled SQL query that is shown with the results."""

    title: Name
    sql: Text


class Protocol(_Section):
    """A validated protocol: the data, stages and claims that define a study."""

    name: Identifier
    question: Text = ""
    primary: Annotated[list[Name], AfterValidator(lambda names: list(dict.fromkeys(names)))] = []
    alpha: Annotated[float, Field(ge=1e-12, le=0.5)] = 0.05
    data: DataSpec | None = None
    stage: Annotated[list[Stage], Field(min_length=1, max_length=limits.MAX_STAGES)]
    claim: Annotated[list[Claim], Field(max_length=limits.MAX_CLAIMS)] = []
    table: list[TableSpec] = []
    report: Function | None = None

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        names = [stage.name for stage in self.stage]
        for stage in self.stage:
            location = f'stage "{stage.name}"'
            if names.count(stage.name) > 1:
                raise ValueError(f'two stages are named "{stage.name}"')
            if stage.name == "data" or "." in stage.name:
                raise ValueError(
                    f'{location}: a stage cannot be named "data" or hold a dot, as --set uses both'
                )
            for need in (*stage.needs, *(stage.certifies.measured_by if stage.certifies else ())):
                if need not in names:
                    raise ValueError(
                        f'{location} needs "{need}", which is not a stage. {suggest_name(need, names)}'
                    )
            for split in stage.opens:
                if split not in self.held_out:
                    suggestion = suggest_name(split, self.held_out)
                    raise ValueError(
                        f'{location} opens "{split}", which is not in data.held_out. {suggestion}'
                    )
            if stage.certifies and stage.certifies.split in self.held_out:
                raise ValueError(
                    f"{location} certifies on a held-out split, but policies come before the freeze"
                )
        self.sort_stages()
        return self

    @model_validator(mode="after")
    def _check_claims(self) -> Self:
        names = [claim.name for claim in self.claim]
        for claim in self.claim:
            location = f'claim "{claim.name}"'
            if names.count(claim.name) > 1:
                raise ValueError(f'two claims are named "{claim.name}"')
            if not self.opened_splits:
                raise ValueError(f"{location} is tested on a held-out split, but no stage opens one")
            if claim.split is None and len(self.opened_splits) > 1:
                raise ValueError(
                    f'{location} needs "split", since stages open {" and ".join(self.opened_splits)}'
                )
            if self.get_claim_split(claim) not in self.opened_splits:
                suggestion = suggest_name(self.get_claim_split(claim), self.opened_splits)
                raise ValueError(
                    f'{location}: "{claim.split}" is not a held-out split that a stage opens. {suggestion}'
                )
        return self

    @property
    def opened_splits(self) -> list[str]:
        """The sorted names of the held-out splits that any stage opens."""
        return sorted({split for stage in self.stage for split in stage.opens})

    def get_claim_split(self, claim: Claim) -> str:
        """Return the name of the held-out split on which `claim` is tested.

        That is `claim.split` if it is set. Otherwise the stages open only one split, and that one is
        returned.
        """
        return claim.split or self.opened_splits[0]

    @property
    def held_out(self) -> list[str]:
        """The names of the held-out splits."""
        return self.data.held_out if self.data else []

    @property
    def exact(self) -> list[str]:
        """The text columns whose case and whitespace matter when checking whether two examples are equal."""
        return self.data.exact if self.data else []

    @property
    def stages(self) -> dict[str, Stage]:
        """The stages by name, in the order of declaration."""
        return {stage.name: stage for stage in self.stage}

    def sort_stages(self) -> list[Stage]:
        """Return the stages in declaration order, except that each stage follows the stages it depends on.

        Raises:
            ValueError: The dependencies between stages, which each declares in `needs`, form a cycle.
        """
        stages = self.stages
        try:
            TopologicalSorter({name: stage.needs for name, stage in stages.items()}).prepare()
        except CycleError as error:
            raise ValueError(f"the stages' needs form a cycle: {' -> '.join(error.args[1])}") from None
        sorted_stages: dict[str, Stage] = {}
        while len(sorted_stages) < len(stages):
            ready = next(
                stage
                for stage in self.stage
                if stage.name not in sorted_stages and all(need in sorted_stages for need in stage.needs)
            )
            sorted_stages[ready.name] = ready
        return list(sorted_stages.values())

    def find_upstream_stages(self, name: str) -> set[str]:
        """Return the names of the stage `name` and of all its direct and indirect dependencies."""
        upstream_names = {name}
        for stage in reversed(self.sort_stages()):
            if stage.name in upstream_names:
                upstream_names.update(stage.needs)
        return upstream_names

    def to_canonical_dict(self) -> dict[str, Any]:
        """Return the values of the protocol that are hashed and stored."""
        return canonicalize_protocol(self.model_dump(exclude_defaults=True))
