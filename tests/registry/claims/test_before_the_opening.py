"""What `plan` and a rehearsal report about claims before the opening, while claims can still be changed."""

import numpy as np
import pytest
from scipy import stats

from tests.registry.claims import duel
from tests.registry.claims.duel import format_claim

REHEARSE_ARGUMENTS = ("run", "duel.toml", "--rehearse", "test=validation")


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"arm": "forrest"}, 'Did you mean "forest"?'),
        ({"versus": "Tree"}, 'Did you mean "tree"?'),
        ({"score": "marks"}, 'Did you mean "mark"?'),
        ({"statistic": "auc", "label": "wards"}, 'Did you mean "ward"?'),
        ({"split": "tset"}, 'Did you mean "test"?'),
        ({"split": "validation"}, "not a held-out split"),
        ({"expect": "hihger"}, "higher"),
        ({"statistic": "f1"}, "macro_f1"),
        ({"verses": "tree"}, 'Did you mean "versus"?'),
        ({"expect": "equivalent"}, "needs a margin above 0"),
        ({"statistic": "auc"}, 'needs "label"'),
        ({"versus": "forest"}, "two different arms"),
    ],
    ids=str,
)
def test_a_mistake_stops_plan_and_run_before_anything_is_written(lab, terms, message):
    duel.write_study(lab, format_claim(**terms))
    for command in (["plan"], ["run", "--open"]):
        result = lab.call(*command, "duel.toml")
        assert (result.code, message in result.err) == (2, True), result.text
    assert not (lab.directory / ".sealbook").exists()


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"versus": "boosting"}, 'no stage seems to record the arm "boosting". Choose from: forest, tree.'),
        ({"versus": None, "statistic": "auc", "label": "y"}, "its margin of 0 cannot be crossed"),
        ({"seeds": [1, 7]}, "no grid has the seed 7"),
        ({"arm": None, "versus": None}, 'it names no arm, and the grid has "forest", "tree"'),
    ],
    ids=str,
)
def test_plan_warns_of_a_suspicious_claim(lab, terms, message):
    assert message in duel.write_study(lab, format_claim(**terms)).ok("plan", "duel.toml")


def test_a_claim_warning_is_repeated_just_before_the_opening(lab):
    output = duel.write_study(lab, format_claim(versus="boosting")).ok("run", "duel.toml", "--open")
    assert 'Check the claim "wins"' in output.partition("About to open")[2].partition("Opened:")[0]


@pytest.mark.parametrize(
    ("arm", "expects_warning"), [("", True), (", arm=f\"{arm}{job.params['lr']}\"", False)]
)
def test_plan_warns_if_jobs_would_record_the_same_scores(lab, arm, expects_warning):
    duel.write_study(lab, body=f'job.scores("test", {{"mark": mark}}{arm})')
    lab.edit("duel.toml", "seed = ", "lr = [1, 2], seed = ")
    assert ('differ only in "lr"' in lab.ok("plan", "duel.toml")) is expects_warning


def test_plan_refuses_an_auc_on_labels_that_are_text(lab):
    duel.write_study(lab, format_claim(statistic="auc", label="y")).edit(
        "data.py", "rows % 2", "(rows % 2).astype(str)"
    )
    assert 'the label "y" is text' in lab.call("plan", "duel.toml").err


@pytest.mark.parametrize(
    "body",
    ['job.scores("test", dict(mark_1=mark))', 'job.scores("test", {f"mark_{n}": mark for n in (1, 2)})'],
)
def test_a_score_name_that_the_source_can_build_gets_no_warning(lab, body):
    assert "Claim" not in duel.write_study(lab, format_claim(score="mark_1"), body=body).ok(
        "plan", "duel.toml"
    )


def test_a_rehearsal_validates_a_score_name_that_only_looks_misspelt(lab):
    duel.write_study(lab, format_claim(score="marks"), body='job.scores("test", {"mark" + chr(115): mark})')
    assert "--rehearse" in lab.call("plan", "duel.toml").err
    lab.ok(*REHEARSE_ARGUMENTS)
    lab.ok("run", "duel", "--open")
    assert duel.read_verdicts(lab)["wins"]["verdict"] == "supported"


def test_the_opening_warns_of_a_claim_that_the_rehearsal_left_incomplete(lab):
    duel.write_study(lab, body=f"mark[0] = np.nan\n{duel.RECORD_SCORES}").ok(*REHEARSE_ARGUMENTS)
    assert 'The rehearsal left the claim "wins" incomplete' in lab.ok("plan", "duel", "--open")


def test_a_rehearsal_scales_the_smallest_effect_to_the_held_out_split(any_lab):
    duel.write_study(any_lab, format_claim(), format_claim(name="again"), seeds=[1])
    output = any_lab.ok(*REHEARSE_ARGUMENTS)
    row = duel.read_verdicts(any_lab)["wins"]
    standard_error = np.std(duel.marks("forest", 1, 60) - duel.marks("tree", 1, 60), ddof=1) / np.sqrt(240)
    expected = stats.t.isf(0.0125, 239) * standard_error * (1 + 0.8416 / stats.norm.isf(0.0125))
    assert row["detectable"] == pytest.approx(expected, rel=1e-4)
    assert (row["standing"], row["examples"]) == ("development", 60)
    assert f'With 80% power, "test" would find an effect of {expected:.3g}: a true value of' in output
    assert "Claims, rehearsed on a stand-in split" in output
    any_lab.ok("run", "duel", "--open")
    assert duel.read_verdicts(any_lab)["wins"]["detectable"] is None


@pytest.mark.parametrize(("seeds", "is_rough"), [(4, True), (5, False)])
def test_the_forecast_is_rough_under_five_seeds(lab, seeds, is_rough):
    output = duel.write_study(lab, seeds=[*range(seeds)]).ok(*REHEARSE_ARGUMENTS)
    assert ("This is rough" in " ".join(output.split())) is is_rough


@pytest.mark.parametrize(
    ("score_expression", "advice"),
    [
        ('mark / 100 + seed * (arm == "forest")', "More seeds would help."),
        ("mark / 100 + marks(arm, 0, len(mark))", "More examples would help."),
    ],
)
def test_a_rehearsal_says_whether_seeds_or_examples_would_help(lab, score_expression, advice):
    output = duel.write_study(lab, body=f"mark = {score_expression}\n{duel.RECORD_SCORES}").ok(
        *REHEARSE_ARGUMENTS
    )
    assert advice in " ".join(output.split())


def test_a_frozen_claim_is_listed_without_a_verdict(lab):
    assert 'awaits the opening of "test"' in duel.write_study(lab).ok("run", "duel.toml")
    assert duel.read_verdicts(lab)["wins"]["verdict"] is None
