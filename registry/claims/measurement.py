"""Computes one claim's estimate and p-value from the stored per-example scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from registry.claims.evidence import Evidence
from registry.claims.selection import (
    IncompleteError,
    ScoresBySeed,
    ScoreSelection,
    list_score_rows,
    select_scores,
)
from registry.db.studies.versions import SplitRow
from registry.errors import InputError, suggest_name
from registry.formats import arrays
from registry.model.protocol import Claim
from registry.splits.overlap.comparison import create_split_comparer
from registry.stats.estimates import Estimate, compute_estimate
from registry.stats.power import Power, estimate_power
from registry.stats.significance import compute_p_value
from registry.store.store import Store


@dataclass(frozen=True)
class Measurement:
    """A claim's estimate and its p-value before any multiple-testing correction.

    Attributes:
        selection: The score rows from which the estimate was computed.
        job_ids: The jobs that recorded those scores, or the ground-truth values.
        incomplete_reason: Why the claim cannot be computed, or None if it can. If it is set, the other fields
            keep their defaults, so `p` is 1.
    """

    selection: ScoreSelection | None = None
    estimate: Estimate | None = None
    p: float = 1.0
    job_ids: tuple[int, ...] = ()
    incomplete_reason: str | None = None


def measure_claim(store: Store, evidence: Evidence, claim: Claim) -> Measurement:
    """Compute the estimate and the unadjusted p-value of `claim` from the scores in `evidence`."""
    split = evidence.get_scored_split(evidence.version.protocol.get_claim_split(claim))
    try:
        selection = select_scores(evidence, claim)
        arm, *versus = (_load_scores(store, by_seed) for by_seed in selection.arms)
        labels, recorded_by = _load_labels(store, evidence, claim, split)
        groups = _load_group_digests(store, evidence, split)
        claim_estimate = compute_estimate(arm, versus[0] if versus else None, claim.statistic, labels, groups)
    except (IncompleteError, InputError) as error:
        return Measurement(incomplete_reason=str(error).rstrip("."))
    job_ids = tuple(sorted({*selection.job_ids, *recorded_by}))
    return Measurement(
        selection, claim_estimate, compute_p_value(claim_estimate, claim.expect, claim.margin), job_ids
    )


def estimate_claim_power(store: Store, evidence: Evidence, claim: Claim, rehearsed: Estimate) -> Power:
    """Predict the smallest effect that `claim` could detect on its held-out split.

    The prediction uses only the number of examples, or groups of examples, in that split.

    Args:
        evidence: The study version and its data splits.
        rehearsed: The claim's estimate from a rehearsal, whose variances are scaled to the held-out size.
    """
    protocol = evidence.version.protocol
    held_out = evidence.splits[protocol.get_claim_split(claim)]
    groups = _load_group_digests(store, evidence, held_out)
    units = held_out.n if groups is None else len(np.unique(groups))
    alpha, in_blocks = protocol.alpha / len(protocol.claim), claim.statistic != "mean"
    return estimate_power(
        rehearsed, units, alpha, in_blocks=in_blocks, is_equivalence=claim.expect == "equivalent"
    )


def _load_scores(store: Store, by_seed: ScoresBySeed) -> NDArray[Any]:
    columns = [_read_score_values(store, row.arrays_sha256) for row in by_seed.values()]
    for row, values in zip(by_seed.values(), columns, strict=True):
        run_description = "".join(f" of {part}" for part in _describe_run(row.arm, row.seed))
        if (values.dtype == object) != (columns[0].dtype == object):
            raise IncompleteError(
                f"the scores{run_description} are text for some seeds, and numbers for others"
            )
        if values.dtype != object and (count := np.count_nonzero(~np.isfinite(values))):
            raise IncompleteError(f"{count:,} of the {len(values):,} scores{run_description} are not finite")
    return np.stack(columns)


def _describe_run(arm: str | None, seed: int | None) -> list[str]:
    return [f"seed {seed}"] * (seed is not None) + [f'the arm "{arm}"'] * (arm is not None)


def _read_score_values(store: Store, sha256: str) -> NDArray[Any]:
    return arrays.decode_arrays(store.get_buffer(sha256))["values"]


def _load_labels(
    store: Store, evidence: Evidence, claim: Claim, split: SplitRow
) -> tuple[NDArray[Any] | None, list[int]]:
    """Load the ground-truth values that the statistic of `claim` needs.

    They come from the column of `split` named `claim.label`. If there is no such column, they come from
    per-example values that a job in `evidence` recorded under that name.

    Returns:
        A pair `(values, job_ids)`. `values` is None if `claim.label` is None. `job_ids` holds the ID of one
        job that recorded the values, or is empty if they did not come from a job.

    Raises:
        IncompleteError: The values are missing or unusable, or jobs recorded conflicting values.
    """
    if claim.label is None:
        return None, []
    data = arrays.decode_arrays(store.get_buffer(split.sha256))
    if (column := data.get(claim.label)) is not None:
        if column.size != split.n:
            raise IncompleteError(f'the label "{claim.label}" has several values for each example')
        if column.dtype.kind == "M":
            raise IncompleteError(f'the label "{claim.label}" holds datetimes, and not numbers or text')
        if column.dtype == object and arrays.mask_missing_values(column).any():
            raise IncompleteError(f'the label "{claim.label}" is missing for some examples')
        return column.ravel(), []
    if not (rows := list_score_rows(evidence, claim, claim.label)):
        suggestion = suggest_name(claim.label, [*data, *(row.name for row in evidence.scores)])
        raise IncompleteError(
            f'the label "{claim.label}" is neither a column of the split nor a score. {suggestion}'
        )
    first, *others = (
        _read_score_values(store, digest) for digest in dict.fromkeys(row.arrays_sha256 for row in rows)
    )
    if not all(np.array_equal(first, other) for other in others):
        raise IncompleteError(f'jobs recorded different true values as "{claim.label}"')
    return first, [rows[0].job_id]


def _load_group_digests(store: Store, evidence: Evidence, split: SplitRow) -> NDArray[Any] | None:
    protocol = evidence.version.protocol
    if protocol.data is None or protocol.data.group is None:
        return None
    return create_split_comparer(store).get_group_digests(split, protocol.data.group, protocol.exact)
