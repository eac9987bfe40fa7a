import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runners.earlyexit.exits import rules, training
from runners.earlyexit.exits.decisions import apply_policy, create_cached_reader, create_signal_reader
from runners.earlyexit.exits.readout import NumpyMlp, Readout, build_gate_inputs, compute_head_signals

DEPTHS = [6, 12, 18, 24]
# The published study's MLP head: P(BLOCK) at each depth, (error, benefit) at each gate, and then the
# (prediction, depth) of the asymmetric, agreement and learned rules, and REVIEW's prediction.
PUBLISHED = [
    ([0.55030, 0.04207, 0.03162, 0.03115], [(0.51494, 0.29410), (0.62123, 0.28941), (0.06218, 0.05343)],
     (0, 12), (0, 18), (0, 18), 0),
    ([0.63350, 0.72577, 0.48129, 0.24415], [(0.36201, 0.24087), (0.22516, 0.07706), (0.62231, 0.40411)],
     (0, 24), (0, 24), (0, 24), -1),
    ([0.78727, 0.57967, 0.78433, 0.84199], [(0.12564, 0.10802), (0.25080, 0.21603), (0.14212, 0.05717)],
     (1, 24), (1, 24), (1, 18), 1),
    ([0.85217, 0.83204, 0.30681, 0.21195], [(0.06761, 0.06066), (0.08743, 0.04617), (0.53670, 0.22256)],
     (0, 24), (1, 12), (1, 6), -1),
    ([0.90477, 0.86073, 0.63435, 0.43592], [(0.03759, 0.03272), (0.06375, 0.03811), (0.35111, 0.07587)],
     (1, 6), (1, 12), (1, 6), -1),
    ([0.76589, 0.90525, 0.93386, 0.86377], [(0.15058, 0.12602), (0.05698, 0.01883), (0.05047, 0.02395)],
     (1, 12), (1, 12), (1, 12), 1),
]  # fmt: skip


def to_probability_pairs(p_block):
    return np.column_stack([1 - np.array(p_block), p_block])


def read_published_signals(depth, rows):
    k = DEPTHS.index(depth)
    p_block, gates = (np.array([case[i] for case in PUBLISHED])[rows] for i in (0, 1))
    signals = compute_head_signals(
        to_probability_pairs(p_block[:, k]), to_probability_pairs(p_block[:, k - 1]) if k else None
    )
    return signals | ({"error": gates[:, k, 0], "benefit": gates[:, k, 1]} if k < 3 else {})


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (rules.make_asymmetric_policy(DEPTHS, 0.95, 0.90), [case[2] for case in PUBLISHED]),
        (rules.make_agreement_policy(DEPTHS, 0.95, 0.80), [case[3] for case in PUBLISHED]),
        (rules.make_learned_policy(DEPTHS, 0.15, 0.10), [case[4] for case in PUBLISHED]),
        (rules.make_abstaining_policy(DEPTHS, 0.8), [(case[5], 24) for case in PUBLISHED]),
        (rules.make_fixed_policy(DEPTHS, 12), [(label, 12) for label in (0, 1, 1, 1, 1, 1)]),
    ],
)
def test_the_published_decisions_are_reproduced(policy, expected):
    decisions = apply_policy(json.loads(json.dumps(policy)), len(PUBLISHED), read_published_signals)
    assert list(zip(decisions.prediction, decisions.depth, strict=True)) == expected


def test_the_grids_are_the_published_ones_in_their_order():
    policies = rules.list_candidate_policies(DEPTHS)
    assert Counter(policy["rule"] for policy in policies) == {
        **dict.fromkeys(["fixed_6", "fixed_12", "fixed_18", "full"], 1),
        **{"asymmetric": 81, "agreement": 81, "learned": 42, "review": 9},
    }
    assert [p["parameters"] for p in policies[4:6]] == [
        {"safe": 0.5, "block": 0.5},
        {"safe": 0.5, "block": 0.7},
    ]


def test_an_exact_tie_is_safe_and_meets_the_lowest_threshold():
    decisions = apply_policy(
        rules.make_asymmetric_policy(DEPTHS, 0.5, 1.01),
        1,
        lambda *_: compute_head_signals(to_probability_pairs([0.5]), None),
    )
    assert (decisions.prediction[0], decisions.depth[0]) == (0, 6)


def test_gate_inputs_match_a_hand_calculation():
    entropy = -(0.2 * np.log(0.2) + 0.8 * np.log(0.8))
    assert build_gate_inputs(to_probability_pairs([0.8]), None)[0] == pytest.approx(
        [0.8, 0.8, entropy, 0, 0, 0]
    )
    assert build_gate_inputs(to_probability_pairs([0.2]), to_probability_pairs([0.3]))[0] == pytest.approx(
        [0.2, 0.8, entropy, 0.7, 1, -0.1]
    )
    assert build_gate_inputs(to_probability_pairs([1.0]), to_probability_pairs([0.3]))[0] == pytest.approx(
        [1, 1, 0, 0.7, 0, 0.7]
    )


def make_features(seed, count=60):
    generator = np.random.default_rng(seed)
    labels = np.arange(count) % 2
    vectors = generator.normal(size=(4, count, 5)) + labels[:, None] * np.linspace(0.7, 1.5, 4)[:, None, None]
    return {"label": labels, "depths": np.array(DEPTHS), "vectors": vectors.astype(np.float32)}


@pytest.fixture(scope="module")
def readout():
    heads, _ = training.fit_heads(training.HEADS["mlp"], make_features(0), 109)
    return Readout.from_arrays(training.fit_temperatures_and_gates(heads, make_features(1), 110).to_arrays())


@settings(max_examples=40)
@given(st.sampled_from(rules.list_candidate_policies(DEPTHS)), st.integers(2, 99))
def test_no_gate_reads_a_later_depth(readout, policy, seed):
    original = make_features(seed)
    before = apply_policy(policy, 60, create_cached_reader(readout, original))
    later = np.array(DEPTHS)[:, None] > before.depth
    scrambled = np.where(later[:, :, None], -10 * original["vectors"], original["vectors"])
    requests = []

    def get_vectors(depth, rows):
        requests.extend((depth, row) for row in rows)
        return scrambled[DEPTHS.index(depth), rows]

    for read_signals in (
        create_cached_reader(readout, original | {"vectors": scrambled}),
        create_signal_reader(readout, 60, get_vectors),
    ):
        after = apply_policy(policy, 60, read_signals)
        assert (after.prediction == before.prediction).all()
        assert (after.depth == before.depth).all()
    assert all(depth <= before.depth[row] for depth, row in requests)


def test_the_learned_gate_expects_more_errors_where_there_are_more(readout):
    unseen = make_features(7, 2000)
    signals = create_cached_reader(readout, unseen)(6, np.arange(2000))
    wrong = signals["label"] != unseen["label"]
    assert signals["error"][wrong].mean() > signals["error"][~wrong].mean()


def test_a_stored_network_computes_what_torch_does():
    model = training.HEADS["mlp"].build(5).eval()
    layers = tuple((model[i].weight.detach().numpy(), model[i].bias.detach().numpy()) for i in (0, 3))
    stored = NumpyMlp.from_arrays(NumpyMlp(np.ones(5), np.full(5, 2.0), layers).to_arrays("head6"), "head6")
    x = make_features(3)["vectors"][0]
    assert stored(x) == pytest.approx(model((torch.tensor(x) - 1) / 2).detach().numpy(), abs=1e-6)


def test_inputs_are_scaled_by_the_sample_deviation_with_a_floor():
    recipe = training.Recipe(training.GATE.build, 0.01, 1)
    inputs = np.array([[0.0, 5], [2, 5]])
    network, _ = training.train_network(recipe, inputs, torch.tensor([0, 1]), torch.nn.CrossEntropyLoss())
    assert network.deviation == pytest.approx([2**0.5, 0.05])


def test_class_weights_temperatures_and_gate_targets_match_hand_calculations():
    assert training.compute_class_weights(np.repeat([0, 1], [256, 128])) == pytest.approx([2 / 3, 4 / 3])
    # An accuracy of 3/4 corresponds to odds of 3, so these logits are four times too large.
    labels = np.array([1, 1, 1, 0])
    assert training.select_temperature(np.tile([0, 4 * np.log(3)], (4, 1)), labels) == 4
    assert training.select_temperature(np.zeros((4, 2)), labels) == 0.5
    targets = training.build_gate_targets(np.array([1, 0, 0, 0]), np.array([1, 1, 0, 1]), labels)
    assert targets.tolist() == [[False, False], [True, True], [True, False], [False, False]]
