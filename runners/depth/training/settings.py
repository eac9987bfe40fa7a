"""Validated parameters of a training stage."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from runners.depth.training.recipes import Recipe, get_recipe
from sealbook import InputError

MAX_WIDTH = 16_384

Count = Annotated[int, Field(strict=True, gt=0)]


class Parameters(BaseModel):
    """The base class of Pydantic models that validate some of a job's parameters and ignore the rest."""

    model_config = ConfigDict(frozen=True)

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> Self:
        """Validate `params`. Raise `InputError`, naming the first parameter that is missing or invalid."""
        try:
            return cls.model_validate(params)
        except ValidationError as error:
            problem = error.errors()[0]
            name, cause = str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ").lower()
            description = f"cannot be {params[name]!r}: {cause}" if name in params else "is missing"
            raise InputError(
                f'The parameter "{name}" {description}. Set it in the protocol or with --set.'
            ) from None


class Settings(Parameters):
    """The parameters that runs must share to be trained together."""

    hidden: tuple[Annotated[Count, Field(le=MAX_WIDTH)], ...]
    epochs: Count
    batch: Count = 64
    validate_every: Count = 5

    @field_validator("hidden")
    @classmethod
    def _validate_hidden_widths(cls, hidden: tuple[int, ...]) -> tuple[int, ...]:
        if len(hidden) != 5:
            raise ValueError("it takes five widths, one for the stem and one for each branch")
        if any(later > earlier for earlier, later in pairwise(hidden)):
            raise ValueError("no width may exceed the one before it, because the bypass crops its input")
        return hidden

    def should_validate_after(self, epoch: int) -> bool:
        """Return whether the validation split is scored after `epoch`."""
        return is_scheduled_epoch(epoch, self.validate_every, self.epochs)


class Trial(Parameters):
    """The parameters that may differ between runs that are trained together."""

    arm: str
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**63)]
    rate: Annotated[float, Field(strict=True, gt=0, le=1e30)]

    @property
    def recipe(self) -> Recipe:
        """The regularisation settings of this run's experimental condition, `arm`."""
        return get_recipe(self.arm)


def is_scheduled_epoch(epoch: int, period: int, epochs: int) -> bool:
    """Return whether `epoch` is the first, the last of `epochs`, or a multiple of `period`."""
    return epoch in (1, epochs) or epoch % period == 0
