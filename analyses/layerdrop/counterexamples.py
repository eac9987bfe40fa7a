"""Small numerical counterexamples to plausible but false statements about deleting layers from a network."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product

import numpy as np

from analyses.layerdrop.interactions import DEGREES, apply_moebius_transform, compute_deletion_interaction
from analyses.layerdrop.masks import FULL, KEPT
from analyses.layerdrop.values import Floats


@dataclass(frozen=True)
class Counterexample:
    """A false claim about deleting layers, with the computed quantities that refute it."""

    name: str
    false_claim: str
    quantities: dict[str, float]


def build_published_counterexamples() -> list[Counterexample]:
    """Compute the five counterexamples about deleting layers that appear in the published layerdrop study."""
    return [
        refute_re_encoding_claim(),
        refute_low_degree_claim(),
        refute_loss_interaction_claim(),
        refute_euler_stability_claim(),
        refute_coarser_integration_claim(),
    ]


def build_unpublished_counterexamples() -> list[Counterexample]:
    """Compute two counterexamples about deleting layers that the published study does not include."""
    return [refute_unbiased_gain_claim(), refute_small_angle_claim()]


def refute_re_encoding_claim() -> Counterexample:
    """Show that a residual block can rotate its input, so that skipping it lowers accuracy."""
    inputs = np.array(list(product((-1.0, 1.0), repeat=2)))
    quarter_turn = np.array([[0.0, -1.0], [1.0, 0.0]])
    branch = inputs @ (quarter_turn - np.eye(2)).T

    def compute_accuracy(outputs: Floats) -> float:
        return float(np.mean((outputs[:, 0] > 0) == (inputs[:, 1] < 0)))

    return Counterexample(
        "re_encoding",
        "Residual blocks cannot re-encode",
        {"accuracy": compute_accuracy(inputs + branch), "skipped_accuracy": compute_accuracy(inputs)},
    )


def refute_low_degree_claim() -> Counterexample:
    """Show that deleting a branch can raise the loss without limit even if branches do not interact.

    The example's logit is linear in the 0/1 variables that say which branches are kept.
    """
    quantities = {}
    for scale in (20, 200):
        logit = scale * (2.0 * KEPT[:, 0] - 1)
        loss = _compute_binary_ce(logit)
        quantities[f"higher_terms_at_{scale}"] = float(
            np.abs(apply_moebius_transform(logit)[DEGREES >= 2]).max()
        )
        quantities[f"damage_at_{scale}"] = float(loss[FULL - 1] - loss[FULL])
    return Counterexample("low_degree", "Low degree means little damage", quantities)


def refute_loss_interaction_claim() -> Counterexample:
    """Show that two branches that are additive in the logit still interact in the cross-entropy."""
    logit = -2.0 + 2 * KEPT[:, 0] + 2 * KEPT[:, 1]
    return Counterexample(
        "loss_interaction",
        "Loss interaction implies serial circuitry",
        {
            "logit_pair": compute_deletion_interaction(logit, 1, 2),
            "ce_pair": compute_deletion_interaction(_compute_binary_ce(logit), 1, 2),
        },
    )


def refute_euler_stability_claim() -> Counterexample:
    """Return a counterexample to the statement that Euler's method is stable for y' = ky if h |k| <= 2.

    With step size h = 0.5, the numerical solution grows without bound both for k = 1 (exponential growth) and
    for k = i (rotation).
    """
    steps = [0.5] * 20
    return Counterexample(
        "euler_stability",
        "Euler's method is stable if step x |rate| <= 2",
        {
            "growth_norm": abs(_integrate_euler(lambda y: y, 1, steps)),
            "growth_exact": float(np.exp(sum(steps))),
            "rotation_norm": abs(_integrate_euler(lambda y: 1j * y, 1, steps)),
            "rotation_exact": float(abs(np.exp(1j * sum(steps)))),
        },
    )


def refute_coarser_integration_claim() -> Counterexample:
    """Show that deleting half of the Euler steps differs from taking half as many steps of twice the size."""
    schedules = {"all_steps": [0.1] * 10, "half_deleted": [0.1] * 5, "half_doubled": [0.2] * 5}
    return Counterexample(
        "coarser_integration",
        "Deleting steps is coarser integration",
        {name: _integrate_euler(lambda _: 1, 0, steps).real for name, steps in schedules.items()},
    )


def refute_unbiased_gain_claim() -> Counterexample:
    """Show that dividing a randomly dropped branch by its keep probability biases a ReLU's mean output."""

    def compute_output(gain: float) -> float:
        skip, branch = -1.0, 1.0
        return max(0.0, skip + gain * branch)

    survival = 0.5
    mixed = survival * compute_output(1 / survival) + (1 - survival) * compute_output(0)
    return Counterexample(
        "inverse_survival",
        "Inverse-survival gains make the output unbiased",
        {"mean_output": mixed, "output_at_gain_1": compute_output(1)},
    )


def refute_small_angle_claim() -> Counterexample:
    """Show that a residual update can make a hidden vector ten times longer without rotating it."""
    before = np.array([1.0, 0.0])
    after = before + 9 * before
    cosine = before @ after / (np.linalg.norm(before) * np.linalg.norm(after))
    increment = np.linalg.norm(after - before) / np.linalg.norm(before)
    return Counterexample(
        "small_angle",
        "A small angle means a small increment",
        {"angle": float(np.arccos(cosine)), "relative_increment": float(increment)},
    )


def _compute_binary_ce(logit: Floats) -> Floats:
    return np.asarray(np.logaddexp(0, -logit))


def _integrate_euler(slope: Callable[[complex], complex], y: complex, steps: Iterable[float]) -> complex:
    for step in steps:
        y += step * slope(y)
    return y
