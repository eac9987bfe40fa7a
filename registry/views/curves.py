"""Loading and downsampling of metric curves for plots.

Downsampling keeps a curve's minima and maxima, its runs of NaN values, and its first and last points.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import astuple, dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection

from registry.db.attempts.events import AttemptState
from registry.db.reporting.curves import count_curve_points, iter_steps_and_values, list_visible_attempts
from registry.model.version import VersionName

Floats = NDArray[np.float64]
ALL_STEPS = (-math.inf, math.inf)
MAX_BUFFERED_POINTS = 250_000  # a longer curve is downsampled in chunks


@dataclass(frozen=True)
class Curve:
    """The steps and values of one metric in one attempt, possibly downsampled."""

    steps: Floats
    values: Floats  # NaN where the logged value is not a finite number
    # For a downsampled curve, the mean of the bucket that each point belongs to. Smoothing uses these,
    # because the extremes alone would be biased.
    means: Floats | None = None


def load_curves(
    connection: Connection,
    study: VersionName,
    attempt_ids: Collection[int],
    metric_name: str,
    max_points: int,
    step_range: tuple[float, float] = ALL_STEPS,
) -> dict[int, Curve]:
    """Return the curve of the metric `metric_name` for each of `attempt_ids`, keyed by attempt ID.

    An attempt is omitted if it never logged the metric. An attempt of a held-out job is also omitted, unless
    an opening of the study version `study` covers that job.

    Args:
        max_points: The approximate number of points to which each curve is downsampled.
        step_range: The lowest and the highest training step to include.
    """
    curves = {}
    for attempt in list_visible_attempts(connection, study.study, attempt_ids):
        with closing(iter_steps_and_values(connection, attempt, metric_name)) as cells:
            steps, values = _read_points(cells, MAX_BUFFERED_POINTS)
        if len(steps) == MAX_BUFFERED_POINTS:
            curves[attempt.attempt_id] = _downsample_in_chunks(
                connection, attempt, metric_name, max_points, step_range
            )
        elif len(steps):
            curves[attempt.attempt_id] = downsample_curve(
                _crop_curve(_sort_by_step(steps, values), *step_range), max_points
            )
    return curves


def downsample_curve(curve: Curve, max_points: int) -> Curve:
    """Return `curve` reduced to about `max_points` points.

    The points are divided into consecutive buckets. Each bucket keeps its minimum, its maximum and its first
    NaN. The curve's first and last points are also kept.
    """
    length = len(curve.steps)
    if length <= max_points:
        return curve
    return _downsample_by_bucket(curve, math.ceil(length / (max_points // 2)))


def _downsample_in_chunks(
    connection: Connection,
    attempt: AttemptState,
    metric_name: str,
    max_points: int,
    step_range: tuple[float, float],
) -> Curve:
    """Return `attempt`'s curve of `metric_name` within `step_range`, downsampled to about `max_points`.

    This is for a curve that is too long to hold in memory, so it is read and downsampled in chunks. The first
    and last points of each chunk are also kept.
    """
    extent = count_curve_points(connection, attempt, metric_name, *step_range)
    total, before, until = extent.stepped or extent.total, extent.before, extent.until
    if not extent.stepped:
        before, until = (
            int(np.clip(n, 0, total)) for n in (np.ceil(step_range[0]), np.floor(step_range[1]) + 1)
        )
    first, end = max(0, before - 1), min(total, until + 1)
    width = math.ceil((end - first) / (max_points // 2))

    def read_chunk(start: int, count: int) -> Curve:
        steps, values = _read_points(cells_in_range, count)
        return Curve(steps if extent.stepped else np.arange(start, start + len(values), dtype=float), values)

    with closing(
        iter_steps_and_values(connection, attempt, metric_name, by_step=extent.stepped > 0)
    ) as cells:
        cells_in_range = islice(cells, 2 * first, 2 * end)
        if end - first <= max(max_points, MAX_BUFFERED_POINTS):
            return downsample_curve(read_chunk(first, max(0, end - first)), max_points)
        size = width * math.ceil(MAX_BUFFERED_POINTS / width)
        chunks = [
            astuple(_downsample_by_bucket(read_chunk(start, size), width))
            for start in range(first, end, size)
        ]
    return Curve(*map(np.concatenate, zip(*chunks, strict=True)))


def _read_points(cells: Iterator[float | None], count: int) -> Floats:
    """Read up to `count` points of a metric curve, and return them as an array of shape (2, n).

    `cells` yields a step, then its value, then the next step, and so on. The array's first row holds the
    steps, and its second row holds the values.
    """
    return np.fromiter(islice(cells, 2 * count), float).reshape(-1, 2).T


def _downsample_by_bucket(curve: Curve, width: int) -> Curve:
    length = len(curve.steps)
    starts = np.arange(0, length, width)
    # Pad the last bucket with its last value. argmin and argmax return the first match, so never a copy.
    buckets = np.pad(curve.values, (0, -length % width), mode="edge").reshape(-1, width)
    gaps = np.isnan(buckets)
    lowest = starts + np.where(gaps, np.inf, buckets).argmin(axis=1)
    highest = starts + np.where(gaps, -np.inf, buckets).argmax(axis=1)
    first_gaps = (starts + gaps.argmax(axis=1))[gaps.any(axis=1)]
    indices = np.unique(np.concatenate([lowest, highest, first_gaps, [0, length - 1]]))

    is_finite = ~np.isnan(curve.values)
    counts = np.add.reduceat(is_finite, starts, dtype=float)
    with np.errstate(invalid="ignore", over="ignore"):
        means = np.add.reduceat(np.where(is_finite, curve.values, 0), starts) / counts
    return Curve(curve.steps[indices], curve.values[indices], means[indices // width])


def _sort_by_step(steps: Floats, values: Floats) -> Curve:
    """Return the curve of `steps` and `values`, sorted by step.

    Points without a step are dropped, or numbered from 0 if no point has one.
    """
    if (is_step_missing := np.isnan(steps)).all():
        return Curve(np.arange(len(steps), dtype=float), values)
    order = np.argsort(steps, kind="stable")[: len(steps) - is_step_missing.sum()]
    return Curve(steps[order], values[order])


def _crop_curve(curve: Curve, low: float, high: float) -> Curve:
    """Return the points of `curve` whose steps are from `low` to `high`.

    One more point is kept on each side, so that the line reaches the chart's edges.
    """
    first = max(0, int(np.searchsorted(curve.steps, low)) - 1)
    part = slice(first, int(np.searchsorted(curve.steps, high, side="right")) + 1)
    return Curve(curve.steps[part], curve.values[part])
