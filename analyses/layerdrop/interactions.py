"""Measure how the effects of deleting a network's four residual branches interact (hypothesis H4).

The output is treated as a function of four bits, each of which is 1 if its branch is kept. The first axis of
each array is indexed by a 4-bit mask, which stands for the kept branches or for a subset of the branches.
"""

from dataclasses import dataclass

import numpy as np

from analyses.layerdrop.logits import centre_logits, compute_rms_distance, compute_stable_cross_entropy
from analyses.layerdrop.masks import BRANCHES, FULL, KEPT, MASKS
from analyses.layerdrop.values import Floats, Ints, Value, compute_mean

DEGREES = KEPT.sum(axis=1)


@dataclass(frozen=True)
class Interpolation:
    """The RMS errors of predicting a network's logits when its branches are scaled by factors in 0 to 1.

    Attributes:
        multilinear_error: The error of multilinear interpolation between the logits under the 16 masks that
            switch each residual branch on or off.
        degree_one_error: The error of the approximation that is linear in the factors.
    """

    multilinear_error: float
    degree_one_error: float


@dataclass(frozen=True)
class Mixture:
    """How randomly dropping one branch, and rescaling it when kept, differs from always running it unscaled.

    Attributes:
        bias: The RMS distance between the expected logits and the unscaled network's logits.
        excess_ce: The expected cross-entropy minus the unscaled network's.
        jensen_gap: The expected cross-entropy minus the cross-entropy of the expected logits.
    """

    bias: float
    excess_ce: float
    jensen_gap: float


def apply_walsh_transform(values: Floats) -> Floats:
    """Return the Walsh-Hadamard coefficients of `values`, whose first axis is a 4-bit branch mask.

    The coefficient of a subset of branches is the mean, over masks, of the value times one sign for each
    branch in the subset: +1 if the mask keeps it, and -1 otherwise.
    """
    return _apply_bitwise_transform([[0.5, 0.5], [-0.5, 0.5]], values)


def invert_walsh_transform(coefficients: Floats) -> Floats:
    """Return the inverse Walsh-Hadamard transform of `coefficients` along its first axis.

    The first axis of the result is indexed by the 4-bit mask of the residual branches that are kept.
    """
    return _apply_bitwise_transform([[1, -1], [1, 1]], coefficients)


def apply_moebius_transform(values: Floats) -> Floats:
    """Return the coefficients of `values` as a multilinear polynomial in the four bits of a branch mask.

    The first axis of `values` is the mask. Entry T of the result multiplies the product of the bits set in T.
    """
    return _apply_bitwise_transform([[1, 0], [-1, 1]], values)


def invert_moebius_transform(coefficients: Floats) -> Floats:
    """Evaluate a multilinear polynomial in the four bits of a branch mask, at each of the 16 masks.

    Entry T on the first axis of `coefficients` multiplies the product of the bits set in T. The first axis of
    the result is the mask.
    """
    return _apply_bitwise_transform([[1, 0], [1, 1]], coefficients)


def _apply_bitwise_transform(bit_matrix: list[list[float]], values: Floats) -> Floats:
    matrix = np.array(bit_matrix)[KEPT[:, None], KEPT].prod(axis=-1)  # [subset, mask]
    return np.tensordot(matrix, values, axes=1)


def compute_logit_changes(logits: Floats) -> Floats:
    """Return the logits under each branch mask minus the logits under the mask that keeps all branches.

    `logits` and the result are [mask, image, class]. Each vector of logits first has its mean over classes
    subtracted.
    """
    values = centre_logits(logits)
    return np.asarray(values - values[FULL])


def compute_degree_energies(coefficients: Floats) -> Floats:
    """Return the sum of the squared `coefficients` of each polynomial degree, as [degree, image].

    The squares are averaged over classes.

    Args:
        coefficients: The coefficients of the logits as a polynomial with one variable for each residual
            branch, as [term, image, class]. A term's index is the bit mask of its variables, so its degree is
            the number of set bits.
    """
    power = np.mean(coefficients**2, axis=-1)
    return np.array([power[degree == DEGREES].sum(axis=0) for degree in range(BRANCHES + 1)])


def compute_higher_order_shares(energy: Floats) -> Floats:
    """Return, for each image, the fraction of its non-constant `energy` that is in degrees 2 and above.

    `energy` [degree, image] holds sums of squared Walsh coefficients. The fraction is NaN for an image whose
    output is the same under every branch mask.
    """
    total = energy[1:].sum(axis=0)
    return np.asarray(energy[2:].sum(axis=0) / np.where(total > 1e-24, total, np.nan))


def average_higher_order_share(energy: Floats) -> Value:
    """Return the mean fraction of the logits' variance across branch masks that is due to interactions.

    Interactions are the terms of degree 2 and above. The mean is over images, omitting those whose logits are
    the same under every mask. It is `Undefined` if no image remains.

    Args:
        energy: The sums of the logits' squared Walsh-Hadamard coefficients, as [degree, image].
    """
    shares = compute_higher_order_shares(energy)
    return compute_mean(shares[~np.isnan(shares)], "no mask changes any image's logits")


def compute_deletion_interaction(loss: Floats, first: int, second: int) -> float:
    """Return the interaction effect on the mean loss of deleting two residual branches together.

    This is the effect of deleting both, minus the sum of the effects of deleting each alone.

    Args:
        loss: The per-image losses, indexed first by the bit mask of the kept branches.
        first: The number of one branch, from 1 to 4.
        second: The number of the other branch.
    """
    first_bit, second_bit = 1 << (first - 1), 1 << (second - 1)
    return float(
        np.mean(
            loss[FULL - first_bit - second_bit]
            - loss[FULL - first_bit]
            - loss[FULL - second_bit]
            + loss[FULL]
        )
    )


def interpolate_multilinear(corners: Floats, gains: Floats) -> Floats:
    """Interpolate multilinearly between `corners`, a network's outputs under its 16 on/off branch masks.

    For each row of `gains` [point, branch], the result is the expected output if each branch were kept with
    the probability in that row.
    """
    weights = np.where(KEPT, gains[:, None], 1 - gains[:, None]).prod(axis=-1)  # [point, mask]
    return np.tensordot(weights, corners, axes=1)


def interpolate_degree_one(corners: Floats, gains: Floats) -> Floats:
    """Return a linear approximation of a network's output when its residual branches are scaled.

    The approximation starts from the output with all branches off. For each branch, it adds the scale factor
    times the change in output from switching on only that branch.

    Args:
        corners: The network's outputs under the 16 masks that switch each branch on or off.
        gains: The scale factors, as [point, branch]. The result has one output for each point.
    """
    terms = apply_moebius_transform(corners)
    singles = [mask for mask in MASKS if mask.bit_count() == 1]
    return np.asarray(terms[0] + np.tensordot(gains, terms[singles], axes=1))


def measure_interpolation_errors(corners: Floats, gains: Floats, logits: Floats) -> Interpolation:
    """Return the RMS errors of predicting `logits` by multilinear and linear interpolation of `corners`.

    Args:
        corners: A network's logits under its 16 on/off branch masks.
        gains: The factors, as [point, branch], by which the branches are scaled.
        logits: The network's actual logits at each point of `gains`.
    """
    return Interpolation(
        multilinear_error=compute_rms_distance(logits, interpolate_multilinear(corners, gains)),
        degree_one_error=compute_rms_distance(logits, interpolate_degree_one(corners, gains)),
    )


def compare_stochastic_depth_to_full(
    survival: float, *, boosted: Floats, skipped: Floats, full: Floats, labels: Ints
) -> Mixture:
    """Compare randomly dropping a branch, as in training, with always running the branch unscaled.

    Args:
        survival: The probability that the branch is kept.
        boosted: The logits with the branch scaled by 1 / `survival`, as it is when kept.
        skipped: The logits without the branch.
        full: The logits with the branch unscaled.
    """
    mixed = survival * boosted + (1 - survival) * skipped
    boosted_ce, skipped_ce = (compute_stable_cross_entropy(logits, labels) for logits in (boosted, skipped))
    mixed_ce = survival * boosted_ce + (1 - survival) * skipped_ce
    return Mixture(
        bias=compute_rms_distance(mixed, full),
        excess_ce=float(np.mean(mixed_ce - compute_stable_cross_entropy(full, labels))),
        jensen_gap=float(np.mean(mixed_ce - compute_stable_cross_entropy(mixed, labels))),
    )
