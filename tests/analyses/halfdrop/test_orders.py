from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import milp

from analyses.halfdrop.orders import OrderScore, rank_orders
from analyses.halfdrop.pairing import Pairing, check_runs_are_paired
from analyses.halfdrop.subsets import ORDERS, format_order_name, list_prefix_subsets
from registry import CheckError
from tests.analyses.halfdrop.samples import make_outcomes_with_errors

# Validation errors of 90,000, and mean cross-entropy.
PUBLISHED = {
    "1234": (2068, 0.079412), "2134": (1981, 0.078935), "3124": (1968, 0.079353), "4123": (1961, 0.076461),
    "1243": (2098, 0.079381), "2143": (2011, 0.078904), "3142": (1898, 0.078418), "4132": (1861, 0.075555),
    "1324": (1984, 0.079484), "2314": (1901, 0.078559), "3214": (1972, 0.078905), "4213": (1962, 0.077161),
    "1342": (1914, 0.078548), "2341": (1898, 0.078899), "3241": (1969, 0.079245), "4231": (1929, 0.077532),
    "1423": (2020, 0.077321), "2413": (1934, 0.077545), "3412": (1929, 0.078473), "4312": (1886, 0.077743),
    "1432": (1920, 0.076416), "2431": (1901, 0.077916), "3421": (1996, 0.079749), "4321": (1953, 0.079019),
}  # fmt: skip


def test_runs_that_give_the_published_scores_give_the_published_ranking():
    # Only the orders' scores are published, so solve for runs that have them.
    visits = np.array([np.isin(range(16), list_prefix_subsets(order)[1:-1]) for order in ORDERS], float)
    errors, ce = np.array([PUBLISHED[format_order_name(order)] for order in ORDERS]).T
    totals = milp(np.zeros(16), integrality=np.ones(16), constraints=(visits, errors, errors)).x.round()
    losses = np.linalg.lstsq(visits / 3, ce)[0]
    scores = rank_orders([make_outcomes_with_errors((totals + seed) // 3, losses) for seed in range(3)])

    for score in scores:
        assert (score.errors, score.ce) == pytest.approx(PUBLISHED[format_order_name(score.order)], abs=1e-6)
    assert (scores[0].order, scores[0].predictions) == ((4, 1, 3, 2), 90_000)
    assert list_prefix_subsets(scores[0].order) == [0, 8, 9, 13, 15]
    # Errors tie at 1898, 1901 and 1929. In the last two, cross-entropy overrides lexicographic order.
    leaders = ["4132", "4312", "3142", "2341", "2431", "2314", "1342", "1432", "4231", "3412"]
    assert [format_order_name(score.order) for score in scores[:10]] == leaders


def test_one_error_outweighs_any_cross_entropy():
    assert OrderScore(1, 9.0, (4, 3, 2, 1), 10) < OrderScore(2, 0.0, (1, 2, 3, 4), 10)


def test_a_complete_tie_selects_the_first_order_and_ignores_the_empty_and_full_subsets():
    scores = rank_orders([make_outcomes_with_errors([9] + [1] * 14 + [7], n=10)])
    assert [score.order for score in scores] == sorted(ORDERS)
    assert {score.errors for score in scores} == {3}


HASHES = dict.fromkeys(("initial", "order", "draws", "data", "gates"), "same")


@pytest.mark.parametrize(
    ("name", "words"),
    [("initial", "initial weights"), ("order", "example order"), ("draws", "gate draws"), ("data", "data")],
)
def test_runs_whose_hashes_differ_are_refused_unless_their_seeds_do(name, words):
    baseline = Pairing("subset0", 201, HASHES, [0] * 4)
    paired = Pairing("subset1", 201, HASHES | {"gates": "other"}, [5, 0, 0, 0])
    mismatched = Pairing("subset2", 201, HASHES | {name: "other"}, [0, 5, 0, 0])
    check_runs_are_paired([baseline, paired, replace(mismatched, seed=202)])
    with pytest.raises(CheckError, match=f"201 is not paired: subset0 and subset2 differ in their {words}"):
        check_runs_are_paired([baseline, paired, mismatched])
