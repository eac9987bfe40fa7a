"""Delete-a-block jackknife: pseudo-values whose spread estimates the sampling variance of a statistic.

Examples are assigned to numbered blocks. A `Statistic` takes one seed's scores, and returns its value on all
examples and the change in that value when each block is left out.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from registry.errors import InputError
from registry.formats.example_digests_v1 import mix_bits
from registry.stats.variance import Table

MAX_BLOCKS = 50

Codes = NDArray[np.intp]
FloatArray = NDArray[np.float64]
Statistic = Callable[[NDArray[Any]], tuple[float, FloatArray]]


def factorize_values(values: NDArray[Any]) -> Codes:
    """Return an integer code for each value, numbered by first appearance rather than by sort order."""
    if values.dtype == object:
        numbers: dict[Any, int] = {}
        return np.array([numbers.setdefault(value, len(numbers)) for value in values.tolist()], np.intp)
    _, first, codes = np.unique(values, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[codes]


def assign_jackknife_blocks(groups: Codes) -> Codes:
    """Distribute groups of examples pseudo-randomly over at most `MAX_BLOCKS` jackknife blocks.

    The shuffle uses a fixed hash function, because NumPy's random generators may change between releases.

    Args:
        groups: The group index of each example. A group is never divided between blocks.

    Returns:
        The block index of each example.
    """
    order = np.argsort(mix_bits(np.arange(groups.max() + 1, dtype=np.uint64)))
    return (order % MAX_BLOCKS)[groups]


def compute_pseudo_values(statistic: Statistic, scores: NDArray[Any]) -> Table:
    """Return jackknife pseudo-values, with a row for each seed and a column for each block of examples.

    The mean of each row equals the statistic of that seed's scores.

    Args:
        statistic: A function that takes one seed's scores. It returns the statistic on all examples, and the
            change in the statistic when each block is left out.
        scores: The scores, with the shape [seeds, examples].
    """
    rows = []
    for seed_scores in scores:
        with np.errstate(divide="ignore", invalid="ignore"):
            full_value, changes = statistic(seed_scores)
        rows.append(full_value + (len(changes) - 1) * (changes.mean() - changes))
    return np.array(rows)


def make_mean_statistic(blocks: Codes) -> Statistic:
    """Return a function that computes the mean of its scores, and how leaving out each block changes it.

    Args:
        blocks: The jackknife block index of each example.
    """
    remaining_counts = len(blocks) - np.bincount(blocks)

    def compute_mean(scores: NDArray[Any]) -> tuple[float, FloatArray]:
        # The changes get multiplied by the number of groups. As differences of two means they would carry
        # enough rounding error to pass for a spread, so they come from the deviations.
        full_value = float(scores.mean())
        deviations = np.bincount(blocks, scores - full_value)
        return full_value, (deviations.sum() - deviations) / remaining_counts

    return compute_mean


def make_rmse_statistic(blocks: Codes, labels: NDArray[Any]) -> Statistic:
    """Return a function that computes the RMSE of predictions, and how leaving out each block changes it.

    Args:
        blocks: The jackknife block index of each example.
        labels: The true value of each example, which must be numeric.
    """
    if labels.dtype == object:
        raise InputError('statistic="rmse" requires a numeric label; got text.')
    mean_statistic = make_mean_statistic(blocks)

    def compute_rmse(predictions: NDArray[Any]) -> tuple[float, FloatArray]:
        mean_square, changes = mean_statistic(np.square(predictions - labels))
        full_value = float(np.sqrt(mean_square))
        return full_value, np.sqrt(np.maximum(mean_square + changes, 0)) - full_value

    return compute_rmse


def make_auc_statistic(blocks: Codes, labels: NDArray[Any]) -> Statistic:
    """Return a function that computes the AUC of scores, and how leaving out each block changes it.

    The AUC is the fraction of positive-negative pairs that the scores rank correctly.

    Args:
        blocks: The jackknife block index of each example.
        labels: The true class of each example. The larger value is the positive class.

    Raises:
        InputError: `labels` does not have exactly two numeric values, or one block holds a whole class.
    """
    if labels.dtype == object or len(np.unique(labels)) != 2:
        raise InputError(
            'statistic="auc" requires a numeric label with exactly 2 distinct values, such as 0 and 1. '
            "The larger value is the positive class."
        )
    is_positive = labels == labels.max()
    positives, negatives = (np.bincount(blocks, side) for side in (is_positive, ~is_positive))
    pairs_without = (positives.sum() - positives) * (negatives.sum() - negatives)
    if not pairs_without.all():
        raise InputError("AUC needs more examples, or groups, of the rarer class.")
    small_blocks = blocks.astype(np.min_scalar_type(blocks.max()))  # NumPy sorts these in linear time
    ends = np.cumsum(np.bincount(blocks))[:-1]

    def compute_auc(scores: NDArray[Any]) -> tuple[float, FloatArray]:
        order = np.argsort(scores)
        ordered, positive, block = scores[order], is_positive[order], small_blocks[order]
        # A pair is counted at both of its examples, so twice in a block that holds them both.
        pair_counts = np.bincount(block, _count_concordant_pairs(ordered, positive))
        members = np.split(np.argsort(block, kind="stable"), ends)
        within_block_counts = np.array(
            [_count_concordant_pairs(ordered[indices], positive[indices]).sum() / 2 for indices in members]
        )
        pairs = pair_counts.sum() / 2
        full_value = float(pairs / (positives.sum() * negatives.sum()))
        return full_value, (pairs - pair_counts + within_block_counts) / pairs_without - full_value

    return compute_auc


def _count_concordant_pairs(sorted_scores: FloatArray, is_positive: NDArray[np.bool_]) -> FloatArray:
    """Return, for each example, the number of correctly ranked positive-negative pairs that it is in.

    For a positive example, this is the number of negatives with a lower score. For a negative example, it is
    the number of positives with a higher score. A tie counts as half a pair.
    """
    rank = np.concatenate([[0], np.cumsum(sorted_scores[1:] != sorted_scores[:-1])])
    positives, negatives = np.bincount(rank, is_positive), np.bincount(rank, ~is_positive)
    below = np.cumsum(negatives) - negatives / 2
    above = positives.sum() - np.cumsum(positives) + positives / 2
    return np.asarray(np.where(is_positive, below[rank], above[rank]), np.float64)


def make_macro_f1_statistic(blocks: Codes, labels: NDArray[Any]) -> Statistic:
    """Return a function that computes the macro F1 of predictions, and how leaving out each block changes it.

    The F1 is averaged over the classes in `labels`. Predicting any other class counts only as a false
    negative.

    Args:
        blocks: The jackknife block index of each example.
        labels: The true class of each example.
    """
    truth = factorize_values(labels)
    shape = (int(blocks.max()) + 1, int(truth.max()) + 1)
    classes = labels[np.unique(truth, return_index=True)[1]]

    def count_by_class(codes: Codes, selected: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Count the examples in the mask `selected` by their class index in `codes`.

        Row 0 of the result counts all of them. Row `i + 1` leaves out those in jackknife block `i`.
        """
        cell_indices = (blocks * shape[1] + codes)[selected]
        cells = np.bincount(cell_indices, minlength=shape[0] * shape[1]).reshape(shape)
        return np.vstack([cells.sum(axis=0), cells.sum(axis=0) - cells])

    true_counts = count_by_class(truth, truth >= 0)

    def compute_macro_f1(predictions: NDArray[Any]) -> tuple[float, FloatArray]:
        if (predictions.dtype == object) != (labels.dtype == object):
            raise InputError(
                "Macro F1 needs predictions and true values that are both numbers, or both text."
            )
        if labels.dtype != object and (predictions != np.floor(predictions)).any():
            raise InputError("Macro F1 needs predicted classes, not probabilities.")
        codes = _find_class_indices(predictions, classes)
        f1 = 2 * count_by_class(codes, codes == truth) / (true_counts + count_by_class(codes, codes >= 0))
        macro = np.where(true_counts > 0, f1, 0).sum(axis=1) / (true_counts > 0).sum(axis=1)
        return float(macro[0]), macro[1:] - macro[0]

    return compute_macro_f1


def _find_class_indices(values: NDArray[Any], classes: NDArray[Any]) -> Codes:
    """Return the index in `classes` of each of `values`, or -1 if it is absent."""
    if classes.dtype == object:
        index_by_class = {value: index for index, value in enumerate(classes.tolist())}
        return np.array([index_by_class.get(value, -1) for value in values.tolist()], np.intp)
    order = np.argsort(classes)
    nearest = order[np.searchsorted(classes[order][:-1], values)]
    return np.where(classes[nearest] == values, nearest, -1)


LABELLED_STATISTICS = {
    "rmse": make_rmse_statistic,
    "auc": make_auc_statistic,
    "macro_f1": make_macro_f1_statistic,
}
