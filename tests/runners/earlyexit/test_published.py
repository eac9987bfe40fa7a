"""The rules, on the scores that the published study gives for its 100 evaluation messages."""

import json

import numpy as np
import pytest

from analyses.earlyexit.measures import compute_measures
from runners.earlyexit.exits import rules
from runners.earlyexit.exits.decisions import apply_policy
from runners.earlyexit.exits.readout import compute_head_signals

DEPTHS = [6, 12, 18, 24]
POLICIES = [
    rules.make_asymmetric_policy(DEPTHS, 0.95, 0.9),
    rules.make_agreement_policy(DEPTHS, 0.95, 0.8),
    rules.make_learned_policy(DEPTHS, 0.15, 0.1),
    rules.make_abstaining_policy(DEPTHS, 0.8),
]


@pytest.fixture(scope="module")
def published_table(real_data):
    """A row has an ID, a label, 4 of P(BLOCK), 3 pairs of error and benefit, and the 4 rules' decisions."""
    path = real_data / "earlyexit" / "published_decisions.txt"
    if not path.is_file():
        pytest.skip("SEALBOOK_TEST_DATA has no earlyexit/published_decisions.txt")
    return np.array([line.split() for line in path.read_text().splitlines() if not line.startswith("#")])


def apply_to_published_scores(table, policy):
    scores = table[:, 2:12].astype(int) / 10_000
    probabilities = np.stack([1 - scores[:, :4], scores[:, :4]], axis=2)

    def read_signals(depth, rows):
        k = DEPTHS.index(depth)
        signals = compute_head_signals(probabilities[rows, k], probabilities[rows, k - 1] if k else None)
        gate = scores[rows, 4 + 2 * k : 6 + 2 * k]
        return signals | ({"error": gate[:, 0], "benefit": gate[:, 1]} if k < 3 else {})

    return apply_policy(json.loads(json.dumps(policy)), len(table), read_signals)


def test_all_400_published_decisions_are_reproduced(published_table):
    actual = []
    for policy in POLICIES:
        policy_decisions = apply_to_published_scores(published_table, policy)
        depths = [""] * len(published_table) if policy["rule"] == "review" else policy_decisions.depth
        actual.append(
            [f"{'SBR'[p]}{depth}" for p, depth in zip(policy_decisions.prediction, depths, strict=True)]
        )
    assert np.shape(actual) == (4, 100)
    assert actual == published_table[:, 12:].T.tolist()


def test_the_published_measures_are_reproduced(published_table):
    full = apply_to_published_scores(published_table, rules.make_fixed_policy(DEPTHS, 24)).prediction
    all_decisions = [apply_to_published_scores(published_table, policy) for policy in POLICIES]
    measures = [
        compute_measures(
            published_table[:, 1].astype(int), policy_decisions.prediction, policy_decisions.depth, full, 24
        )
        for policy_decisions in all_decisions
    ]
    counts = [(m.answered, m.correct, m.missed_toxic, m.false_blocks, m.added_errors) for m in measures]
    assert counts == [(100, 78, 17, 5, 0), (100, 79, 15, 6, 1), (100, 79, 15, 6, 1), (64, 56, 7, 1, 0)]
    assert [m.projected_skipped for m in measures] == pytest.approx([0.1725, 0.165, 0.3375, 0])
