"""A table with known intervals, and slow and obvious versions of the claims' statistics."""

import numpy as np
from scipy import stats

SCORES = np.array(
    [
        [0.3, -0.1, 0.8, 0.2, 0.5, -0.4, 0.9, 0.1],
        [0.2, 0.0, 0.7, 0.4, 0.6, -0.3, 1.1, 0.0],
        [0.5, -0.2, 0.9, 0.1, 0.7, -0.2, 0.8, 0.3],
    ]
)


def compute_crossed_interval(table, alpha=0.05):
    """Return the estimate and both bounds, from the mean squares of a two-way analysis of variance."""
    seed_count, unit_count = table.shape
    mean = table.mean()
    row_sum_squares = unit_count * sum((row.mean() - mean) ** 2 for row in table)
    column_sum_squares = seed_count * sum((column.mean() - mean) ** 2 for column in table.T)
    residual_sum_squares = ((table - mean) ** 2).sum() - row_sum_squares - column_sum_squares
    over_seeds, residual = 0, 0
    if seed_count > 1:
        over_seeds = stats.t.isf(alpha / 2, seed_count - 1) ** 2 * row_sum_squares / (seed_count - 1)
        residual = residual_sum_squares / ((seed_count - 1) * (unit_count - 1))
    over_units = stats.t.isf(alpha / 2, unit_count - 1) ** 2 * max(
        column_sum_squares / (unit_count - 1) - residual, 0
    )
    half_width = np.sqrt((over_seeds + over_units) / table.size)
    return mean, mean - half_width, mean + half_width


def compute_reference_pseudo_values(metric, labels, arm, blocks):
    """Leaves out each block in turn, and calls `metric(labels, scores)` on the rest."""
    rows, names = [], sorted(set(blocks))
    for scores in arm:
        full_value = metric(labels, scores)
        leave_one_out = np.array([metric(labels[blocks != name], scores[blocks != name]) for name in names])
        row = len(names) * full_value - (len(names) - 1) * leave_one_out
        rows.append(row - row.mean() + full_value)
    return np.array(rows)


def compute_splitmix64(state):
    word = (state + 0x9E3779B97F4A7C15) % 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def assign_reference_blocks(groups):
    names = list(dict.fromkeys(groups))
    block_by_name = dict(zip(names, sorted(range(len(names)), key=compute_splitmix64), strict=True))
    return np.array([block_by_name[name] % 50 for name in groups])


def get_estimate_and_bounds(result):
    return result.estimate, result.low, result.high
