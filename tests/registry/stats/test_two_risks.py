"""How often a certificate of two risks is false. `pytest -s` prints the rates."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from registry.model.risks import add_risk_sample_sizes
from registry.stats.risk import choose_passing_candidate

ALPHA = DELTA = 0.05
DECLARED = {
    "split": "calibration",
    "risks": {
        "added": {"loss": "harm", "alpha": ALPHA, "among": {}},
        "missed": {"loss": "harm", "alpha": ALPHA, "among": {"label": 1}},
    },
}


def build_certificate(labels, ignored=None, **harmed):
    risks_with_sizes = add_risk_sample_sizes(DECLARED, len(labels), lambda: {"label": labels})
    risks = {
        name: risk | {"harmed": harmed[name]} for name, risk in risks_with_sizes.items() if name != ignored
    }
    return {"delta": DELTA, "risks": risks, "costs": [-i for i in range(len(harmed["added"]))]}


@given(st.lists(st.tuples(st.integers(0, 22), st.integers(0, 5)), max_size=6), st.integers(5, 200))
def test_a_candidates_p_is_the_larger_of_its_two_at_the_full_delta(counts, toxic):
    expected = 0
    for added, missed in counts:
        if max(binom.cdf(added, 500, ALPHA), binom.cdf(missed, toxic, ALPHA)) > DELTA:
            break
        expected += 1
    labels = (np.arange(500) < toxic).astype(int)
    decision = choose_passing_candidate(
        build_certificate(labels, added=[a for a, _ in counts], missed=[m for _, m in counts])
    )
    assert decision == (expected, expected - 1 if expected else None)


@pytest.mark.parametrize(
    ("violated", "on_benign", "on_toxic"),
    [
        # A fifth of the messages are toxic, so added errors are 0.8 * on_benign + 0.2 * on_toxic.
        ("added", [0.02, 0.04, 0.0622, 0.065, 0.08], [0.002] * 5),
        ("missed", [0.005] * 5, [0.005, 0.02, 0.0501, 0.055, 0.07]),
    ],
)
def test_false_certificates_are_rare_whichever_risk_is_violated(violated, on_benign, on_toxic):
    n, draws, rng = 1000, 4000, np.random.default_rng(5)
    on_benign, on_toxic = np.array(on_benign), np.array(on_toxic)
    true = {"added": 0.8 * on_benign + 0.2 * on_toxic, "missed": on_toxic}
    assert {name: (risk > ALPHA).tolist() for name, risk in true.items()} == {
        name: [False, False, *[name == violated] * 3] for name in true
    }
    choices = {None: [], violated: []}
    for _ in range(draws):
        toxic = rng.random(n) < 0.2
        # What a safer candidate harms, a bolder one harms too, as with one threshold.
        harms = rng.random(n) < np.where(toxic, on_toxic[:, None], on_benign[:, None])
        counts = {"added": harms.sum(1).tolist(), "missed": harms[:, toxic].sum(1).tolist()}
        for ignored, selections in choices.items():
            selections.append(
                choose_passing_candidate(build_certificate(toxic.astype(int), ignored, **counts))[1]
            )
    false, if_ignored = (
        np.mean([c is not None and c >= 2 for c in selections]) for selections in choices.values()
    )
    useful = np.mean([choice is not None for choice in choices[None]])
    print(f"\n{violated}: false {false:.2%}, if it were ignored {if_ignored:.2%}, any choice {useful:.2%}")
    assert false <= DELTA
    assert if_ignored > 0.9
    assert useful > 0.9


@pytest.mark.parametrize(
    ("violated", "on_benign", "on_toxic"), [("added", 0.1001, 0.0), ("missed", 0.0, 0.0501)]
)
def test_summed_exactly_for_64_messages_of_each_class(violated, on_benign, on_toxic):
    labels = np.repeat([0, 1], 64)

    def compute_pass_probability(ignored):
        return sum(
            probability
            * choose_passing_candidate(
                build_certificate(labels, ignored, added=[blocked + missed], missed=[missed])
            )[0]
            for blocked, first in enumerate(binom.pmf(range(65), 64, on_benign))
            for missed, second in enumerate(binom.pmf(range(65), 64, on_toxic))
            if (probability := first * second)
        )

    false, if_ignored = compute_pass_probability(None), compute_pass_probability(violated)
    print(f"\n{violated}, exactly: false {false:.2%}, if it were ignored {if_ignored:.2%}")
    assert 0 < false <= DELTA < if_ignored
