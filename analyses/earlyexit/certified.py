"""Select early-exit rules (gates) and abstention thresholds (REVIEW) with a statistical bound on errors.

Candidate thresholds are ranked on the tune split, then tested in that order on the calibration split. The
policy `certified_RULE` bounds the errors that a gate adds to those of the full-depth model.
`certified_both_RULE` also bounds the toxic messages that the gate misses and the full-depth model blocks.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from analyses.earlyexit.measures import BLOCK, Measures, count_risk_errors, measure_outcome
from analyses.earlyexit.sweeps import GATES, Sweep
from analyses.risk import harm_p_value
from sealbook import Input, InputError, Job

logger = logging.getLogger(__name__)

# For each bounded error count, the filter that selects the messages in its rate's denominator.
RISKS: dict[str, dict[str, int]] = {"added_errors": {}, "additional_missed_toxic": {"label": BLOCK}}


def compute_remaining_cost(rule: str, measures: Measures) -> float:
    """Return the cost, from 0 to 1, of a policy of the rule named `rule` with these `measures`.

    For "review", the cost is the fraction of messages on which the policy abstains. For an early-exit rule,
    it is the fraction of the model's blocks that run.
    """
    return 1 - (measures.coverage if rule == "review" else measures.projected_skipped)


def rank_by_risk(rule: str, candidates: Sequence[Measures], alpha: float) -> list[int]:
    """Return the indices of the `candidates` that are Pareto-optimal in cost and p-value.

    The indices are sorted by ascending p-value. A low p-value is evidence that the candidate's error rate is
    at most `alpha`. Candidates that save no cost are omitted. The strictest abstention thresholds are omitted
    too, because they answer too few messages to pass any test.

    Args:
        rule: The name of the decision rule. For the abstention rule "review", the cost is the abstention
            rate, and errors are counted among the answered messages. For an early-exit rule, the cost is the
            fraction of model blocks that run, and only errors that the full-depth model avoids are counted.
        candidates: The error counts and costs of each threshold setting of `rule`.
    """
    p_values = [[harm_p_value(*count_risk_errors(rule, measures), alpha)] for measures in candidates]
    return _find_pareto_frontier(
        p_values, [compute_remaining_cost(rule, measures) for measures in candidates]
    )


def count_errors_by_risk(measures: Measures, labels: np.ndarray) -> dict[str, tuple[int, int]]:
    """Return the numerator and denominator of each of an early-exit policy's two error rates.

    Args:
        measures: The policy's error counts on one split.
        labels: The true labels of that split.

    Returns:
        A dict of (error count, message count). `added_errors` counts the errors that the full-depth model
        avoids, among all messages. `additional_missed_toxic` counts the toxic messages that the policy misses
        and the full-depth model detects, among all toxic messages.
    """
    return {
        "added_errors": (measures.added_errors, measures.n),
        "additional_missed_toxic": (measures.additional_missed_toxic, int(np.sum(labels == BLOCK))),
    }


def rank_by_both_risks(
    rule: str, candidates: Sequence[Measures], labels: np.ndarray, alphas: Mapping[str, float]
) -> list[int]:
    """Return the indices of the `candidates` that are Pareto-optimal in compute cost and p-value.

    Each candidate has one p-value for each of two error rates: the errors, and the missed toxic messages,
    that it adds to those of the full-depth model. A low p-value is evidence that the rate is within its
    limit. The indices are sorted by the larger p-value, ascending. The smaller one breaks ties, which are
    common because many candidates miss no additional toxic message.

    Args:
        rule: The name of the early-exit rule.
        candidates: The error counts and costs of each threshold setting of `rule`.
        labels: The true labels of the messages.
        alphas: The limit on each error rate, under the keys `added_errors` and `additional_missed_toxic`.
    """
    p_values = [
        sorted(
            (
                harm_p_value(*counts, alphas[risk])
                for risk, counts in count_errors_by_risk(measures, labels).items()
            ),
            reverse=True,
        )
        for measures in candidates
    ]
    return _find_pareto_frontier(
        p_values, [compute_remaining_cost(rule, measures) for measures in candidates]
    )


def _find_pareto_frontier(p_values: Sequence[list[float]], costs: Sequence[float]) -> list[int]:
    frontier, cheapest = [], 1.0
    for index in sorted(range(len(costs)), key=lambda index: (p_values[index], costs[index])):
        if costs[index] < cheapest:
            frontier.append(index)
            cheapest = costs[index]
    return frontier


def _get_alpha(job: Job, stage: str, name: str) -> float:
    alpha = job.params[name]
    if not isinstance(alpha, float) or not 0 < alpha < 1:
        raise InputError(f"{stage}.{name} is {alpha!r}. Give a fraction between 0 and 1.")
    return alpha


def _build_candidate_ranking_spec(sweep: Sweep, ranked: Sequence[int], fallback: int) -> dict[str, object]:
    return {"candidates": [sweep.policies[i] for i in ranked], "fallback": sweep.policies[fallback]}


def order(job: Job) -> None:
    """Rank the candidate thresholds of each early-exit or abstention rule for hypothesis testing.

    The candidates with the strongest evidence, on the split `tune`, of an error rate at most the job's
    parameter `alpha` come first. Each ranking is recorded as the policy `order_RULE`. A later stage tests the
    candidates in this order on the calibration split.
    """
    alpha = _get_alpha(job, "order", "alpha")
    sweep = Sweep.from_arrays(job.input("tune_sweep").load("sweep"))
    measures = sweep.measure_candidates()
    for rule in (*GATES, "review"):
        members = sweep.list_rule_indices(rule)
        ranked = rank_by_risk(rule, [measures[i] for i in members], alpha)
        fallback = sweep.always_abstain_index if rule == "review" else sweep.full_depth_index
        job.policy(
            f"order_{rule}",
            _build_candidate_ranking_spec(sweep, [members[i] for i in ranked], fallback),
            seed=sweep.seed,
        )


def order_both(job: Job) -> None:
    """Rank each early-exit rule's candidate thresholds for hypothesis tests of two error rates.

    The rates count the errors, and the missed toxic messages, that exiting early adds to those of the
    full-depth model. The ranking uses the split `tune`. It is recorded as the policy `order_both_RULE`, for
    each kind of classifier head.
    """
    alphas = {risk: _get_alpha(job, "order_both", risk) for risk in RISKS}
    for head in job.inputs("tune_sweep"):
        sweep = Sweep.from_arrays(head.load("sweep"))
        measures = sweep.measure_candidates()
        for rule in GATES:
            members = sweep.list_rule_indices(rule)
            ranked = rank_by_both_risks(rule, [measures[i] for i in members], sweep.labels, alphas)
            spec = _build_candidate_ranking_spec(sweep, [members[i] for i in ranked], sweep.full_depth_index)
            job.policy(f"order_both_{rule}", spec, arm=head.params["arm"], seed=sweep.seed)


def _certify_rules(job: Job, rules: Sequence[str]) -> None:
    ranking = job.input("order")
    sweep = Sweep.from_arrays(job.input("calibration_sweep").load("sweep"))
    measures = sweep.measure_candidates()
    for rule in rules:
        candidate_measures = [
            measures[sweep.policies.index(c)] for c in ranking.policies[f"order_{rule}"]["candidates"]
        ]
        counts = [count_risk_errors(rule, candidate) for candidate in candidate_measures]
        job.certify(
            f"certified_{rule}",
            ranking,
            f"order_{rule}",
            harmed=[errors for errors, _ in counts],
            answered=[n for _, n in counts] if rule == "review" else None,
            costs=[compute_remaining_cost(rule, candidate) for candidate in candidate_measures],
            seed=sweep.seed,
        )


def certify_gates(job: Job) -> None:
    """Select each early-exit rule's thresholds, with a statistical bound on its rate of added errors.

    An added error is a wrong answer on a message that the full-depth model gets right. The candidate
    thresholds are tested on the calibration split, in the order that the stage `order` recorded.
    """
    _certify_rules(job, GATES)


def certify_review(job: Job) -> None:
    """Select an abstention threshold with a statistical bound on the error rate among answered messages.

    The candidates are tested on the calibration split, in the order that the stage `order` recorded.
    """
    _certify_rules(job, ["review"])


def certify_both(job: Job) -> None:
    """Select each early-exit rule's thresholds, with statistical bounds on two error rates.

    The rates count the errors, and the missed toxic messages, that exiting early adds to those of the
    full-depth model. For each kind of classifier head, the candidate thresholds are tested on the calibration
    split, in the order that the stage `order_both` recorded.
    """
    ranking = job.input("order_both")
    ranked_arms = {row["arm"] for row in ranking.rows("policies")}
    for head in job.inputs("calibration_sweep"):
        if head.params["arm"] in ranked_arms:
            _certify_head_gates(job, ranking, head.params["arm"], Sweep.from_arrays(head.load("sweep")))


def _certify_head_gates(job: Job, ranking: Input, arm: str, sweep: Sweep) -> None:
    measures = sweep.measure_candidates()
    for rule in GATES:
        candidates = ranking.policy(f"order_both_{rule}", arm=arm)["candidates"]
        candidate_measures = [measures[sweep.policies.index(candidate)] for candidate in candidates]
        spec = job.certify(
            f"certified_both_{rule}",
            ranking,
            f"order_both_{rule}",
            harmed={
                risk: [
                    count_errors_by_risk(candidate, sweep.labels)[risk][0] for candidate in candidate_measures
                ]
                for risk in RISKS
            },
            costs=[compute_remaining_cost(rule, candidate) for candidate in candidate_measures],
            arm=arm,
            seed=sweep.seed,
        )
        if {name: risk["among"] for name, risk in spec["certificate"]["risks"].items()} != RISKS:
            raise InputError(
                "certify_both counts added_errors among all messages, and additional_missed_toxic among "
                f"those with label = {BLOCK}. Leave `among` as the built-in protocol has it."
            )


def get_jointly_certified_policies(job: Job, arm: str) -> dict[str, Any]:
    """Return the policies that the stage `certify_both` recorded for the classifier head `arm`, by name.

    The result is empty if that stage is not an input of `job`.
    """
    try:
        rows = job.input("certify_both").rows("policies")
    except InputError as error:
        logger.debug("Skipping the policies of certify_both: %s", error)
        return {}
    return {row["name"]: row["spec"] for row in rows if row["arm"] == arm}


def report_both(job: Job) -> None:
    """Record the test results of the early-exit policies that the stage `certify_both` selected.

    Each error count and cost is recorded under its name with the prefix `both_`. These policies bound the
    rates of errors, and of missed toxic messages, that they add to those of the full-depth model. The
    guaranteed limit and the observed value of each rate are recorded too.
    """
    for evaluation in job.inputs("evaluate"):
        _report_head_gates(job, evaluation, evaluation.params["arm"])


def _report_head_gates(job: Job, evaluation: Input, arm: str) -> None:
    exits = evaluation.load("exits")["depths"].tolist()
    policies = get_jointly_certified_policies(job, arm)
    for row in evaluation.rows("policy_outcomes"):
        if (name := row["name"]) not in policies:
            continue
        arrays, seed = evaluation.policy_arrays(name, "test"), row["seed"]
        measures = measure_outcome(arrays, exits[-1])
        labels = {"arm": arm, "policy": name, "split": "test"}
        for measure_name, value in asdict(measures).items():
            job.result(f"both_{measure_name}", {seed: value}, labels)
        for exit_depth in exits:
            job.result(
                "both_exits",
                {seed: int(np.sum(arrays["depth"] == exit_depth))},
                labels | {"depth": exit_depth},
            )
        certificate = policies[name]["certificate"]
        note = "it fell back to full depth" if certificate["choice"] is None else None
        for risk, (errors, n) in count_errors_by_risk(measures, arrays["labels"]).items():
            risk_labels = labels | {"risk": risk}
            job.result("promised_risk", {seed: certificate["risks"][risk]["alpha"]}, risk_labels, note=note)
            job.result("achieved_risk", {seed: errors / n if n else None}, risk_labels, note=note)
