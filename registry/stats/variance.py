"""The crossed random-effects model: how much a mean varies with the seeds, and with the examples."""

__lazy_modules__ = ["scipy.special"]

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

Table = NDArray[np.float64]  # a row for each seed, and a column for each example, group or block


@dataclass(frozen=True)
class Variances:
    """The variance components of the overall mean of a 2-D array of scores.

    The array has a row for each seed. Each column is an example, a group of examples or a jackknife block.

    Attributes:
        by_seed: The variance of the overall mean, as estimated from the row means. It includes `residual`.
        by_unit: The variance of the overall mean, as estimated from the column means. It includes `residual`.
        residual: The part of that variance that is due to the interaction of rows and columns.
        seeds: The number of rows.
        units: The number of columns.
    """

    by_seed: float
    by_unit: float
    residual: float
    seeds: int
    units: int

    @classmethod
    def from_table(cls, table: Table) -> "Variances":
        """Estimate the variance components of `table` by two-way analysis of variance."""
        seeds, units = table.shape
        rows, columns = table.mean(axis=1), table.mean(axis=0)
        by_unit = float(columns.var(ddof=1)) / units
        if seeds == 1:
            return cls(0.0, by_unit, 0.0, seeds, units)
        squares = sum(float(np.square(row - row.mean() - columns + rows.mean()).sum()) for row in table)
        residual = squares / ((seeds - 1) * (units - 1) * seeds * units)
        return cls(float(rows.var(ddof=1)) / seeds, by_unit, residual, seeds, units)

    def compute_half_width(self, alpha: float) -> float:
        """Return the half-width of the mean's confidence interval at level 1 - `alpha`.

        The variance over seeds and the variance over examples each get their own t quantile, because there
        may be as few as two seeds, and so only one degree of freedom.
        """
        over_seeds = (
            _compute_t_critical_value(self.seeds - 1, alpha) * math.sqrt(self.by_seed)
            if self.seeds > 1
            else 0.0
        )
        over_units = _compute_t_critical_value(self.units - 1, alpha) * math.sqrt(
            max(self.by_unit - self.residual, 0)
        )
        return math.hypot(over_seeds, over_units)

    def scale_data(self, factor: float, units: int) -> "Variances":
        """Return the variances that are expected with `factor` times as many examples.

        Args:
            units: The number of columns (examples, groups or jackknife blocks) that the score table would
                then have.
        """
        residual = self.residual / factor
        by_seed = max(self.by_seed - self.residual + residual, min(self.by_seed, residual))
        return Variances(by_seed, self.by_unit / factor, residual, self.seeds, units)

    def scale_by_seed_count_factor(self, factor: int) -> "Variances":
        """Return the variances expected from `factor` times as many seeds."""
        residual = self.residual / factor
        by_unit = self.by_unit - self.residual + residual
        return Variances(self.by_seed / factor, by_unit, residual, self.seeds * factor, self.units)


def _compute_t_critical_value(degrees_of_freedom: int, alpha: float) -> float:
    return -float(stdtrit(degrees_of_freedom, alpha / 2))
