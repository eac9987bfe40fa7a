"""Selects the recorded scores that a claim refers to, and detects expected scores that are missing.

An arm is one of the experimental conditions that a claim compares. An endpoint is the name of a checkpoint.
"""

import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from registry import limits
from registry.claims.evidence import Evidence, is_admitted_and_finished
from registry.db.seal.claims import EvaluationJob, ScoreRow
from registry.errors import suggest_name
from registry.formats.values import to_label_text
from registry.model.caveats import format_truncated_list, quote_names
from registry.model.protocol import Claim, Protocol, Stage

Seed = int | None
ScoresBySeed = dict[Seed, ScoreRow]


class IncompleteError(Exception):
    """A claim cannot be computed. The message says what is missing."""


@dataclass(frozen=True)
class ScoreSelection:
    """The database rows that identify the per-example scores from which one claim is computed.

    Attributes:
        arms: One mapping from seed to row for each experimental condition in the claim. The tested condition
            comes first, followed by the baseline if there is one. Two conditions have the same seeds, unless
            one of them was run only once.
        job_ids: The IDs of the jobs that recorded those rows.
    """

    arms: list[ScoresBySeed]
    job_ids: list[int]

    @property
    def seeds(self) -> list[Seed]:
        """The seeds of the experimental condition in `arms` that was run with the most seeds."""
        largest_arm = max(self.arms, key=len)
        return list(largest_arm)

    @property
    def score_hashes(self) -> list[dict[Seed, str]]:
        """For each experimental condition in `arms`, the hash of its stored scores by seed."""
        return [{seed: row.arrays_sha256 for seed, row in arm.items()} for arm in self.arms]


def select_scores(evidence: Evidence, claim: Claim) -> ScoreSelection:
    """Return the score rows in `evidence` that `claim` refers to, by experimental condition and seed.

    Raises:
        IncompleteError: The scores that the claim needs are missing or ambiguous, or a job that may record
            some of them has not finished.
    """
    scored = list_score_rows(evidence, claim, claim.score)
    if not scored:
        split = evidence.version.protocol.get_claim_split(claim)
        known = {row.name for row in _filter_by_split(evidence, split)}
        suggestion = f" {suggest_name(claim.score, known).rstrip('.')}" if known else ""
        raise IncompleteError(
            f'no job recorded the score "{claim.score}" on "{split}"{"." * bool(suggestion)}{suggestion}'
        )
    # If an arm has no scores, its job may be unfinished, which is then the error to report.
    if not {row.arm for row in scored}.issuperset(filter(None, claim.arms)):
        _require_finished_jobs(evidence, claim, {evidence.jobs[row.job_id].stage for row in scored})
    rows = _filter_by_endpoint(claim, [_filter_by_arm(scored, claim, arm) for arm in claim.arms])
    arms = _select_required_seeds(evidence, claim, rows)
    if not claim.seeds:  # with explicit seeds, other unfinished jobs do not matter
        _require_finished_jobs(evidence, claim, {evidence.jobs[row.job_id].stage for row in scored})
    used = {
        row.job_id for arm, arm_rows in zip(arms, rows, strict=True) for row in arm_rows if row.seed in arm
    }
    return ScoreSelection(arms, sorted(used))


def list_score_rows(evidence: Evidence, claim: Claim, name: str) -> list[ScoreRow]:
    """Return the rows in `evidence` for the score called `name`, on the data split that `claim` tests.

    In a rehearsal, the rows are those of the development split that replaces that split.
    """
    return [
        row
        for row in _filter_by_split(evidence, evidence.version.protocol.get_claim_split(claim))
        if row.name == name
    ]


def _filter_by_split(evidence: Evidence, split: str) -> Iterator[ScoreRow]:
    return (row for row in evidence.scores if (row.stands_for or row.split) == split)


def _filter_by_arm(scored: list[ScoreRow], claim: Claim, arm: str | None) -> list[ScoreRow]:
    if rows := [row for row in scored if row.arm == arm]:
        return rows
    known = {row.arm for row in scored if row.arm is not None}
    if arm is not None:
        suggestion = suggest_name(arm, known).rstrip(".") if known else "None of them has an arm"
        raise IncompleteError(f'the arm "{arm}" has no scores "{claim.score}". {suggestion}')
    if len(known) > 1:
        raise IncompleteError(
            f'the claim needs "arm", since there are scores of {format_truncated_list(quote_names(known))}'
        )
    return scored


def _filter_by_endpoint(claim: Claim, arms: list[list[ScoreRow]]) -> list[list[ScoreRow]]:
    """Return `arms` with only the score rows of the model checkpoint that `claim.endpoint` names.

    An experimental condition whose rows name no checkpoint, such as a fixed baseline, keeps all its rows, so
    that it can be compared with any checkpoint of the other condition.

    Args:
        arms: One list of score rows for each experimental condition that the claim compares.

    Raises:
        IncompleteError: A condition lacks the named checkpoint, or has several and the claim names none.
    """
    known = [{row.endpoint for row in rows} for rows in arms]
    if claim.endpoint is None:
        if ambiguous := next((endpoints for endpoints in known if len(endpoints) > 1), None):
            names = format_truncated_list(quote_names(name or "" for name in ambiguous))
            raise IncompleteError(f'the claim needs "endpoint", since there are scores at {names}')
        return arms
    is_recorded = any(claim.endpoint in endpoints for endpoints in known)
    for rows, endpoints in zip(arms, known, strict=True):
        if claim.endpoint not in endpoints and not (is_recorded and endpoints == {None}):
            suggestion = suggest_name(claim.endpoint, filter(None, endpoints)).rstrip(".")
            raise IncompleteError(
                f'{_describe_arm_or_score(rows)} has no scores at the endpoint "{claim.endpoint}". '
                f"{suggestion}"
            )
    return [[row for row in rows if row.endpoint == claim.endpoint] or rows for rows in arms]


def _select_required_seeds(
    evidence: Evidence, claim: Claim, arms: list[list[ScoreRow]]
) -> list[ScoresBySeed]:
    recorded = [_index_by_seed(rows) for rows in arms]
    is_fixed = [
        len(by_seed) == 1 < max(map(len, recorded)) and not _has_more_planned_seeds(evidence, rows)
        for by_seed, rows in zip(recorded, arms, strict=True)
    ]
    varied = [rows for rows, fixed in zip(arms, is_fixed, strict=True) if not fixed]
    planned = [{row.seed for row in rows} | _find_planned_seeds(evidence, rows) for rows in varied]
    if not claim.seeds and all(len(arm_seeds) == 1 for arm_seeds in planned):
        return recorded
    required = claim.seeds or sorted(
        {seed for arm_seeds in planned for seed in arm_seeds if seed is not None}
    )
    for rows in varied:
        if missing := sorted(set(required) - {row.seed for row in rows}):
            seeds = f"seed{'s' * (len(missing) > 1)} {format_truncated_list(list(map(str, missing)))}"
            raise IncompleteError(f"{_describe_arm_or_score(rows)} has no scores for {seeds}")
    return [
        by_seed if fixed else {seed: by_seed[seed] for seed in required}
        for by_seed, fixed in zip(recorded, is_fixed, strict=True)
    ]


def _has_more_planned_seeds(evidence: Evidence, rows: list[ScoreRow]) -> bool:
    """Return whether the study planned to run an experimental condition with more than one seed.

    When a condition has only one recorded run, this distinguishes missing runs from a baseline that was meant
    to run only once.

    Args:
        evidence: The study version and its jobs.
        rows: The score rows that were recorded for the condition.
    """
    return len(_find_planned_seeds(evidence, rows, same_arm_only=not evidence.has_divergence)) > 1


def _index_by_seed(rows: list[ScoreRow]) -> ScoresBySeed:
    """Return a mapping from each seed to its row in `rows`, the score rows of one experimental condition.

    If several jobs recorded identical scores for a seed, as for a shared baseline, the first row is used.

    Raises:
        IncompleteError: Two rows have the same seed but different scores, or only some rows have a seed.
    """
    by_seed: ScoresBySeed = {}
    for row in rows:
        first = by_seed.setdefault(row.seed, row)
        if first.arrays_sha256 != row.arrays_sha256:
            raise IncompleteError(
                f"jobs {first.job_id} and {row.job_id} recorded different scores for "
                f"{_describe_arm_or_score(rows)}. "
                "Each needs an arm, seed or endpoint of its own"
            )
    if None in by_seed and len(by_seed) > 1:
        raise IncompleteError(
            f"some scores of {_describe_arm_or_score(rows)} have a seed, and some have none"
        )
    return by_seed


def _find_planned_seeds(
    evidence: Evidence, rows: list[ScoreRow], *, same_arm_only: bool = False
) -> set[Seed]:
    """Return the seeds with which the study planned to run one experimental condition.

    The stages that recorded `rows` are searched first, and then their upstream stages. A stage qualifies if
    its grid parameter `seed` includes every seed in `rows`. The result is the seeds of the first qualifying
    stage whose `arm` parameter includes the condition or is absent. If there is no such stage, the first
    qualifying stage is used, because the condition may be derived from one that this stage runs. The result
    is empty if no stage qualifies.

    Args:
        evidence: The study version and its jobs.
        rows: The score rows that were recorded for the condition.
        same_arm_only: Whether to accept only a stage whose `arm` parameter includes the condition.
    """
    protocol, arm, recorded = evidence.version.protocol, rows[0].arm, {row.seed for row in rows}
    fallback_seeds: set[Seed] = set()
    for stage in _walk_upstream_stages(protocol, sorted({evidence.jobs[row.job_id].stage for row in rows})):
        seeds = set(map(limits.to_int64_or_none, stage.grid.get("seed", ())))
        arms = list_parameter_labels(stage, "arm")
        if seeds and None not in seeds and recorded <= seeds:
            if arm in arms or not (arms or same_arm_only):
                return seeds
            fallback_seeds = fallback_seeds or seeds
    return set() if same_arm_only else fallback_seeds


def list_parameter_labels(stage: Stage, key: str) -> list[str]:
    """Return the values that the parameter `key` takes in the jobs of `stage`, as non-empty strings.

    None is omitted, and any other non-string value is converted to JSON. The columns `arm` and `endpoint` of
    job outputs are converted in the same way, so the strings can be compared with those columns.
    """
    return list(filter(None, map(to_label_text, stage.grid.get(key, [stage.params.get(key)]))))


def _walk_upstream_stages(protocol: Protocol, names: Iterable[str]) -> Iterator[Stage]:
    queue = list(names)
    for name in queue:
        yield protocol.stages[name]
        queue += [need for need in protocol.stages[name].needs if need not in queue]


def _require_finished_jobs(evidence: Evidence, claim: Claim, stages: Collection[str]) -> None:
    """Raise `IncompleteError` if a job of `stages` that may record scores for `claim` has not finished.

    Otherwise a failed job would be silently left out of the claim's estimate.
    """
    jobs = [
        job for job in evidence.jobs.values() if job.stage in stages and not is_admitted_and_finished(job)
    ]
    if names := quote_names(job.stage for job in jobs if _may_affect_claim(claim, job)):
        raise IncompleteError(f"jobs of {format_truncated_list(names)} have not finished")


def _may_affect_claim(claim: Claim, job: EvaluationJob) -> bool:
    endpoint = to_label_text(json.loads(job.params).get("endpoint"))
    has_arm = None in (job.arm, claim.arm) or job.arm in claim.arms
    return has_arm and (None in (endpoint, claim.endpoint) or endpoint == claim.endpoint)


def _describe_arm_or_score(rows: list[ScoreRow]) -> str:
    return f'the score "{rows[0].name}"' if rows[0].arm is None else f'the arm "{rows[0].arm}"'
