"""Claims, results and scores as named values, so that they can be matched across jobs or versions."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from registry.db.outputs.results import ResultRow
from registry.db.reporting.job_details import Score
from registry.db.seal.claims import ClaimRow
from registry.display import format_labels
from registry.views.diff.rows import Interval, Key


def collect_claim_values(claims: Iterable[ClaimRow]) -> dict[Key, Any]:
    """Return the estimate, interval, adjusted p-value, verdict and standing of each tested claim in `claims`.

    Each value is keyed by its label in a comparison table, such as "NAME" or "NAME: interval".
    """
    values: dict[Key, Any] = {}
    for row in claims:
        if row.verdict is not None:
            values |= _collect_estimate_values(row.name, row, {"adjusted p": row.p_adjusted})
    return values


def collect_result_values(
    results: Sequence[ResultRow], job_labels: Mapping[int, Sequence[str]]
) -> dict[Key, Any]:
    """Return the estimate, interval, verdict and standing of each of `results`, for a comparison table.

    Each key of the returned dict is a row name in that table, such as "accuracy" for the estimate of the
    result "accuracy", and "accuracy: interval" for its interval.

    Args:
        job_labels: For each job ID, the `key=value` strings that distinguish that job from the other jobs of
            the same study version. They are added to the row names of that job's results.
    """
    names = [
        " ".join([row.name, *format_labels(row.labels), *job_labels.get(row.job_id, ())]) for row in results
    ]
    values: dict[Key, Any] = {}
    for name, row in zip(add_suffixes_to_duplicate_names(names), results, strict=True):
        values |= _collect_estimate_values(name, row, {})
    return values


def collect_score_values(scores: Sequence[Score], job_labels: Mapping[int, Sequence[str]]) -> dict[Key, Any]:
    """Return the mean over examples of each of `scores`, for a table that compares jobs or study versions.

    Each key of the returned dict is a row name in that table, such as "correct on test seed=1" for the score
    "correct" on the split "test".

    Args:
        job_labels: For each job ID, the `key=value` strings that distinguish that job from the other jobs of
            the same study version. They are added to the row names. Pass an empty mapping when comparing
            single jobs. The row names then omit the seed and the experimental condition (arm) if all of
            `scores` share them, so that the scores of different jobs fall in the same row.
    """
    keys = ("arm", "seed", "endpoint") if job_labels else _find_varying_keys(scores)
    names = []
    for row in scores:
        state = [f"{key}={value}" for key in keys if (value := getattr(row, key)) is not None]
        words = dict.fromkeys([*state, *job_labels.get(row.job_id, ())])
        names.append(" ".join([f"{row.name} on {row.split}", *words]))
    return {
        name: row.mean
        for name, row in zip(add_suffixes_to_duplicate_names(names), scores, strict=True)
        if row.mean is not None
    }


def add_suffixes_to_duplicate_names(names: Iterable[str]) -> list[str]:
    """Return `names` with " (2)", " (3)" and so on appended to repeated names."""
    counts: Counter[str] = Counter()
    unique_names = []
    for name in names:
        counts[name] += 1
        unique_names.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
    return unique_names


def _find_varying_keys(scores: Sequence[Score]) -> list[str]:
    return [*(key for key in ("arm", "seed") if len({getattr(row, key) for row in scores}) > 1), "endpoint"]


def _collect_estimate_values(
    name: str, row: ClaimRow | ResultRow, extra_values: Mapping[str, Any]
) -> dict[Key, Any]:
    parts = {
        "interval": None if row.low is None or row.high is None else Interval(row.low, row.high),
        **extra_values,
        "verdict": row.verdict and row.verdict.value,
        "standing": row.standing and row.standing.value,
    }
    values: dict[Key, Any] = {name: "undefined" if row.estimate is None else row.estimate}
    return values | {f"{name}: {part}": value for part, value in parts.items() if value is not None}
