import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from analyses.earlyexit.cascade import build_cascades, choose_cascade, select_best_cascade
from analyses.earlyexit.choice import Limits
from analyses.earlyexit.measures import compute_measures
from analyses.earlyexit.sweeps import GATES, Sweep
from runners.earlyexit.exits import rules
from runners.earlyexit.exits.decisions import apply_policy
from runners.earlyexit.exits.readout import compute_head_signals

DEPTHS = [6, 12, 18, 24]
LABELS = np.repeat([0, 1], 20)


def make_signal_reader(seed, skill):
    """Return a reader of signals that favour the true label by `skill`, and more so at greater depth."""
    generator = np.random.default_rng(seed)
    logits = skill * (2 * LABELS - 1) * np.arange(2, 6)[:, None] / 3 + generator.normal(size=(4, 40))
    p_block, scores = 1 / (1 + np.exp(-logits)), generator.random((4, 2, 40)) / 4
    pairs = np.stack([1 - p_block, p_block], axis=2)

    def read_signals(depth, rows):
        k = DEPTHS.index(depth)
        signals = compute_head_signals(pairs[k, rows], pairs[k - 1, rows] if k else None)
        return signals | {"error": scores[k, 0, rows], "benefit": scores[k, 1, rows]}

    return read_signals


def run_sweep(read_signals):
    policies = rules.list_candidate_policies(DEPTHS)
    all_decisions = [apply_policy(policy, 40, read_signals) for policy in policies]
    columns = (
        np.stack([getattr(decisions, name) for decisions in all_decisions])
        for name in ("prediction", "depth")
    )
    return Sweep(np.arange(40), LABELS, DEPTHS, policies, *columns, seed=0)


@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.floats(0.3, 2), st.sampled_from(GATES))
def test_the_chosen_pair_matches_an_exhaustive_search(seed, skill, gate):
    read_signals = make_signal_reader(seed, skill)
    sweep = run_sweep(read_signals)
    pairs, full, best = build_cascades(sweep, gate), sweep.prediction[sweep.full_depth_index], (np.inf, None)
    assert len(pairs.policies) == 9 * (42 if gate == "learned" else 81)
    for i, policy in enumerate(pairs.policies):
        decisions = apply_policy(policy, 40, read_signals)
        assert decisions.prediction.tolist() == pairs.prediction[i].tolist()
        assert decisions.depth.tolist() == pairs.depth[i].tolist()
        answered, wrong = np.sum(decisions.prediction >= 0), decisions.prediction == 1 - LABELS
        if answered >= 8 and 20 * wrong.sum() <= answered and not np.any(wrong & (full == LABELS)):
            best = min(best, (decisions.depth.sum(), -answered, i))
    index, fell_back = choose_cascade(sweep, gate, Limits())
    assert (None if fell_back else index) == best[-1]


def test_only_a_message_that_reaches_the_last_depth_can_be_reviewed():
    p_block = {6: [0.96, 0.6, 0.6], 12: [0.5, 0.6, 0.6], 18: [0.5, 0.6, 0.6], 24: [0.5, 0.15, 0.7]}

    def read_signals(depth, rows):
        p = np.array(p_block[depth])[rows]
        return compute_head_signals(np.column_stack([1 - p, p]), None)

    parameters = {"safe": 0.9, "block": 0.95, "confidence": 0.8}
    (policy,) = (
        p
        for p in build_cascades(run_sweep(make_signal_reader(0, 1)), "asymmetric").policies
        if p["parameters"] == parameters
    )
    decisions = apply_policy(policy, 3, read_signals)
    assert (decisions.prediction.tolist(), decisions.depth.tolist()) == ([1, 0, -1], [6, 24, 24])


def make_measures(depth, *, wrong=(), reviewed=0, full_is_wrong_too=False):
    prediction = LABELS.copy()
    prediction[list(wrong)] ^= 1
    full = prediction.copy() if full_is_wrong_too else LABELS
    prediction[40 - reviewed :] = -1
    return compute_measures(LABELS, prediction, np.full(40, depth), full, 24)


@pytest.mark.parametrize(
    "shallow",
    [
        make_measures(6, wrong=[0, 1]),
        make_measures(6, wrong=[20]),
        make_measures(6, reviewed=33),
        make_measures(6, wrong=[0, 1, 2], full_is_wrong_too=True),
    ],
    ids=["added errors", "newly missed toxic", "coverage", "covered accuracy"],
)
def test_each_limit_of_either_rule_excludes_a_pair(shallow):
    assert select_best_cascade([shallow, make_measures(18)], Limits(max_added_error=0.025)) == 1


def test_depth_decides_first_then_added_errors_then_coverage_then_the_order():
    ranked = [
        make_measures(6, wrong=[0], reviewed=9),
        make_measures(12, reviewed=5),
        make_measures(12, reviewed=6),
    ]
    ranked.append(make_measures(12, wrong=[0]))
    limits = Limits(max_added_error=0.025)
    assert [select_best_cascade(ranked[k:][::-1], limits) for k in range(4)] == [3, 2, 1, 0]
    assert select_best_cascade([ranked[1]] * 2, limits) == 0


@pytest.mark.parametrize("gate", GATES)
def test_with_no_pair_within_the_limits_every_message_is_reviewed(gate):
    sweep = run_sweep(make_signal_reader(0, -1))
    index, fell_back = choose_cascade(sweep, gate, Limits())
    decisions = apply_policy(build_cascades(sweep, gate).policies[index], 40, make_signal_reader(1, 50))
    assert (fell_back, set(decisions.prediction), set(decisions.depth)) == (True, {-1}, {24})
