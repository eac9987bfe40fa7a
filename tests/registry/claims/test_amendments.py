"""No amendment after the opening improves a claim's standing or its adjusted p-value."""

import pytest

from tests.registry.claims import duel
from tests.registry.claims.duel import RECORD_SCORES, format_claim, open_and_read_verdicts

WEAK_CLAIM = format_claim(name="weak", margin=0.3)
NULL_CLAIM = format_claim(name="null", arm="tree", versus=None)


def amend_and_read_verdicts(lab, *claims, **settings):
    duel.write_study(lab, *claims, **settings).ok("run", "duel.toml", "--open", "--amend", "second thoughts")
    return duel.read_verdicts(lab)


def test_a_claim_cannot_change_without_an_amendment(lab):
    open_and_read_verdicts(lab)
    result = duel.write_study(lab, format_claim(expect="lower")).call("run", "duel.toml", "--open")
    assert (result.code, "--amend" in result.err) == (3, True)
    assert "expect" in result.text


def test_an_added_claim_is_exploratory_and_the_others_stay_as_they_were(any_lab):
    before = open_and_read_verdicts(any_lab)["wins"]
    rows = amend_and_read_verdicts(any_lab, format_claim(), WEAK_CLAIM)
    assert (rows["wins"]["standing"], rows["wins"]["p_adjusted"]) == ("confirmatory", before["p_adjusted"])
    assert rows["weak"]["reasons"] == "the claim was added or changed after the opening"
    assert rows["weak"]["standing"] == "exploratory"


@pytest.mark.parametrize(
    "change", [{"margin": -0.1}, {"expect": "lower"}, {"seeds": [1, 2]}, {"says": "Trees win"}], ids=str
)
def test_a_changed_claim_is_exploratory_and_the_first_keeps_its_verdict(lab, change):
    before = open_and_read_verdicts(lab)
    assert amend_and_read_verdicts(lab, format_claim(**change))["wins"]["standing"] == "exploratory"
    assert duel.read_verdicts(lab, "duel@1")["wins"] == before["wins"] | {"study": "duel@1"}


def test_a_looser_alpha_makes_every_claim_exploratory(lab):
    open_and_read_verdicts(lab)
    assert amend_and_read_verdicts(lab, top="alpha = 0.2")["wins"]["standing"] == "exploratory"


@pytest.mark.parametrize("other", [[], [format_claim(name="null")]], ids=["removed", "changed"])
def test_withdrawing_a_claim_does_not_loosen_the_correction(lab, other):
    before = open_and_read_verdicts(lab, WEAK_CLAIM, NULL_CLAIM)["weak"]
    row = amend_and_read_verdicts(lab, WEAK_CLAIM, *other)["weak"]
    assert row["p_adjusted"] == before["p_adjusted"] == pytest.approx(2 * row["p"])
    assert (row["standing"], row["remarks"]) == (
        "confirmatory",
        'the correction still counts "null", as first declared',
    )
    assert "Claims of duel@1" in lab.ok("audit", "duel")


@pytest.mark.parametrize(
    "change", [{"seeds": [1, 2]}, {"seeds": [1, 2, 3, 4]}, {"body": f"mark *= 2\n{RECORD_SCORES}"}], ids=str
)
def test_a_claim_on_other_scores_is_exploratory(lab, change):
    open_and_read_verdicts(lab)
    assert amend_and_read_verdicts(lab, **change)["wins"]["standing"] == "exploratory"


def test_dropping_the_seed_that_diverged_does_not_make_a_claim_confirmatory(lab):
    body = f'if seed == 3: job.diverged("nan")\n{RECORD_SCORES}'
    assert open_and_read_verdicts(lab, body=body)["wins"]["verdict"] == "incomplete"
    row = amend_and_read_verdicts(lab, body=body, seeds=[1, 2])["wins"]
    assert (row["seeds"], row["standing"]) == (2, "exploratory")


def test_claims_may_change_freely_before_the_opening(lab):
    duel.write_study(lab, format_claim(expect="lower"), NULL_CLAIM).ok(
        "run", "duel.toml", "--rehearse", "test=validation"
    )
    row = open_and_read_verdicts(lab)["wins"]
    assert (row["standing"], row["remarks"], row["p_adjusted"]) == ("confirmatory", None, row["p"])
