"""Generate simulated experiments whose true effect is known. Each has new seeds and new examples.

An arm is one of the one or two models in an experiment.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import ndtr

from registry.stats.estimates import Estimate, compute_estimate

MEAN_MARGIN = 1.0  # makes a classifier about 80% accurate


@dataclass(frozen=True)
class SimulatedTrial:
    """The per-example values of one simulated experiment, and the true value of its statistic."""

    arms: NDArray[Any]  # [one or two arms, seeds, examples]
    truth: float = 0.0
    statistic: str = "mean"
    labels: NDArray[Any] | None = None
    groups: NDArray[Any] | None = None

    def compute_estimate(self) -> Estimate:
        """Return the estimate of `self.statistic`, such as a mean or an AUC, from the simulated values.

        If the experiment has two models, the estimate is the first model's statistic minus the second's.
        """
        versus = self.arms[1] if len(self.arms) > 1 else None
        return compute_estimate(self.arms[0], versus, self.statistic, self.labels, self.groups)


@dataclass(frozen=True)
class Setting:
    """The parameters of a simulated comparison of two models: its size and its random effects.

    Each example's simulated score is a sum of normally distributed offsets. One of them is the example's
    difficulty, which both models share and whose standard deviation (SD) is 1.

    Attributes:
        seeds: The number of seeds for each model.
        examples: The number of examples.
        seed_shift: The SD of an offset that is drawn for each model and seed.
        arm_by_example: The SD of an offset that is drawn for each model and example.
        noise: The SD of an offset that is drawn for each model, seed and example.
    """

    seeds: int
    examples: int
    seed_shift: float
    arm_by_example: float
    noise: float

    def __str__(self) -> str:
        return f"{self.seeds} x {self.examples:,}, SD {self.sd_label}"

    @property
    def sd_label(self) -> str:
        """The three standard deviations as comma-separated text."""
        return f"{self.seed_shift:g}, {self.arm_by_example:g}, {self.noise:g}"

    @property
    def within_run_variance(self) -> float:
        """The variance of the simulated scores across examples, for one model and one seed."""
        return 1 + self.arm_by_example**2 + self.noise**2

    def sample_seed_shifts(self, rng: Generator) -> NDArray[np.float64]:
        """Return a normally distributed offset for each of two models and each seed, as [2, seeds, 1]."""
        return rng.normal(0, self.seed_shift, (2, self.seeds, 1))

    def sample_deviations(self, rng: Generator) -> NDArray[np.float64]:
        """Return random zero-mean offsets to two models' simulated scores, as [2, seeds, examples].

        Each offset is the sum of three normal draws: one for the example, one for the model and example, and
        one for the model, seed and example.
        """
        shared = rng.normal(size=self.examples)
        by_arm = rng.normal(0, self.arm_by_example, (2, 1, self.examples))
        return shared + by_arm + rng.normal(0, self.noise, (2, self.seeds, self.examples))

    def sample_margins(self, rng: Generator) -> NDArray[np.float64]:
        """Return the simulated scores of two equally accurate classifiers, as [2, seeds, examples].

        A positive score means that the example is classified correctly.
        """
        return MEAN_MARGIN + self.sample_seed_shifts(rng) + self.sample_deviations(rng)


SIX_SETTINGS = (
    Setting(3, 360, 0.02, 0.5, 0.3),
    Setting(10, 360, 0.02, 0.5, 0.3),
    Setting(10, 2000, 0, 0.5, 0.1),
    Setting(3, 2000, 0.15, 0.3, 0.3),
    Setting(5, 2000, 0.3, 0, 0.3),
    Setting(2, 360, 0.1, 0.5, 0.3),
)
DEFAULT_SETTING = Setting(5, 1000, 0.02, 0.5, 0.3)


def sample_classifiers(setting: Setting, rng: Generator, effect: float = 0.0) -> SimulatedTrial:
    """Return a simulated comparison of two classifiers whose true accuracies differ by `effect`.

    A prediction is correct if its random score is positive. The first classifier is made the more accurate
    one by adding a constant to its scores, and subtracting the same constant from the second's.

    Args:
        setting: The numbers of seeds and examples, and the standard deviations of the random effects.
    """
    margin_sd = math.sqrt(setting.within_run_variance + setting.seed_shift**2)
    margin_shift = brentq(
        lambda shift: (
            ndtr((MEAN_MARGIN + shift) / margin_sd) - ndtr((MEAN_MARGIN - shift) / margin_sd) - effect
        ),
        0,
        100,
    )
    return SimulatedTrial(
        setting.sample_margins(rng) + _stack_arm_values(margin_shift, -margin_shift) > 0, effect
    )


def sample_grouped_trial(sizes: str, rng: Generator, *, as_accuracy: bool) -> SimulatedTrial:
    """Return a simulated comparison of two equally good models on examples that are correlated in groups.

    Args:
        sizes: The distribution of group sizes: "equal", "lognormal", or "dominant" (one group has half the
            examples).
        as_accuracy: Whether the scores are booleans (correct or not) instead of real-valued margins.
    """
    weights = {
        "equal": np.ones(40),
        "lognormal": rng.lognormal(size=40),
        "dominant": np.array([19] + [1] * 19),
    }[sizes]
    # Every group gets one example, and the rest are allocated in proportion to the weights.
    ends = (
        np.cumsum(1 + weights / weights.sum() * (DEFAULT_SETTING.examples - len(weights))).round().astype(int)
    )
    groups = np.repeat(np.arange(len(weights)), np.diff(ends, prepend=0))
    margins = DEFAULT_SETTING.sample_margins(rng) + rng.normal(0, 0.3, (2, 1, len(weights)))[:, :, groups]
    return SimulatedTrial(margins > 0 if as_accuracy else margins, groups=groups)


def sample_equal_size_groups_trial(
    group_count: int, group_sd: float, arm_count: int, rng: Generator
) -> SimulatedTrial:
    """Return a simulated accuracy experiment whose examples fall into `group_count` equal groups.

    Args:
        group_sd: The standard deviation of the groups' difficulty.
        arm_count: 1 for a single model, or 2 to compare two equally accurate models.
    """
    groups = np.arange(DEFAULT_SETTING.examples) % group_count
    margins = DEFAULT_SETTING.sample_margins(rng) + rng.normal(0, group_sd, (2, 1, group_count))[:, :, groups]
    accuracy = float(
        ndtr(
            MEAN_MARGIN
            / math.sqrt(DEFAULT_SETTING.within_run_variance + DEFAULT_SETTING.seed_shift**2 + group_sd**2)
        )
    )
    return SimulatedTrial(margins[:arm_count] > 0, accuracy if arm_count == 1 else 0.0, groups=groups)


def sample_rare_class(positive_count: int, arm_count: int, rng: Generator) -> SimulatedTrial:
    """Return a simulated one-seed AUC experiment on 500 examples, of which `positive_count` are positive.

    Args:
        arm_count: 1 for a single model with a true AUC of 0.92, or 2 to compare it with one of 0.86.
    """
    labels, separations = np.arange(500) < positive_count, _stack_arm_values(2.0, 1.5)
    scores = labels * separations + (rng.normal(size=500) + rng.normal(size=(2, 1, 500))) / math.sqrt(2)
    first, second = ndtr(separations.ravel() / math.sqrt(2))
    return SimulatedTrial(scores[:arm_count], first if arm_count == 1 else first - second, "auc", labels)


def sample_rare_error_trial(
    rate: float, example_count: int, arm_count: int, rng: Generator, seed_count: int = 3
) -> SimulatedTrial:
    """Return a simulated accuracy experiment in which errors, or disagreements between two models, are rare.

    The seeds mostly err on the same examples, so further seeds add little information.

    Args:
        rate: The error rate of a single model, or the rate at which two models disagree.
        arm_count: The number of models, 1 or 2. Of two, the first is correct in 90% of the disagreements.
    """
    flips = (rng.random(example_count) < rate / 0.8) & (rng.random((seed_count, example_count)) < 0.8)
    if arm_count == 1:
        return SimulatedTrial(~flips[None], 1 - rate)
    is_repair = rng.random(example_count) < 0.9
    return SimulatedTrial(np.array([~(flips & ~is_repair), ~(flips & is_repair)]), rate * (0.9 - 0.1))


def sample_rankers(setting: Setting, rng: Generator) -> SimulatedTrial:
    """Return a simulated AUC comparison of two models, of which the first is better, with 30% positives."""
    labels, separations = rng.random(setting.examples) < 0.3, _stack_arm_values(1.5, 1.2)
    scores = labels * (separations + setting.sample_seed_shifts(rng)) + setting.sample_deviations(rng)
    first, second = ndtr(
        separations.ravel() / math.sqrt(2 * setting.within_run_variance + setting.seed_shift**2)
    )
    return SimulatedTrial(scores, first - second, "auc", labels)


def sample_regressors(setting: Setting, rng: Generator) -> SimulatedTrial:
    """Return a simulated RMSE comparison of two regression models, of which the second has 10% larger errors.

    Each seed also multiplies a model's errors by a random factor.
    """
    labels = rng.normal(size=setting.examples)
    errors = (
        _stack_arm_values(1.0, 1.1) * np.exp(setting.sample_seed_shifts(rng)) * setting.sample_deviations(rng)
    )
    truth = -0.1 * math.exp(setting.seed_shift**2 / 2) * math.sqrt(setting.within_run_variance)
    return SimulatedTrial(labels + errors, truth, "rmse", labels)


def sample_four_classes(setting: Setting, rng: Generator) -> SimulatedTrial:
    """Return a simulated macro F1 comparison of two equally good classifiers on four imbalanced classes.

    A wrong prediction is always the true class plus 1, modulo 4.
    """
    labels = rng.choice(4, setting.examples, p=[0.5, 0.3, 0.15, 0.05])
    return SimulatedTrial(
        np.where(setting.sample_margins(rng) > 0, labels, (labels + 1) % 4), 0.0, "macro_f1", labels
    )


def _stack_arm_values(first: float, second: float) -> NDArray[np.float64]:
    return np.array([first, second]).reshape(2, 1, 1)
