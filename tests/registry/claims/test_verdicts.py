"""From recorded scores to the rows of the view `claims`."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

import sealbook
from tests.registry.claims import duel
from tests.registry.claims.duel import RECORD_SCORES, build_score_matrix, format_claim, open_and_read_verdicts


def list_statistics(row):
    return [row[name] for name in ("estimate", "low", "high", "p")]


def test_a_claim_is_what_compare_gives_for_the_same_arrays(any_lab):
    row = open_and_read_verdicts(any_lab, format_claim(says="The forest wins"))["wins"]
    expected = sealbook.compare(build_score_matrix("forest"), build_score_matrix("tree"))
    assert list_statistics(row) == pytest.approx(list_statistics(vars(expected)))
    assert row["estimate"] == pytest.approx(
        np.mean(build_score_matrix("forest") - build_score_matrix("tree"))
    )
    columns = ("says", "seeds", "examples", "verdict", "standing", "reasons", "remarks")
    assert [row[key] for key in columns] == [
        "The forest wins",
        3,
        240,
        "supported",
        "confirmatory",
        None,
        None,
    ]
    result_rows = any_lab.sql("SELECT result_id, name, n, interval_over FROM results")
    assert [list(result_row.values()) for result_row in result_rows] == [
        [row["result_id"], "wins", 3, "seeds and examples"]
    ]


@pytest.mark.parametrize(
    ("terms", "verdict"),
    [
        ({"expect": "lower"}, "opposite"),
        ({"margin": 0.5}, "unresolved"),
        ({"margin": 2.0}, "opposite"),
        ({"arm": "tree", "versus": "forest", "margin": -2.0}, "supported"),
        ({"expect": "equivalent", "margin": 2.0}, "supported"),
        ({"expect": "equivalent", "margin": 0.5}, "unresolved"),
        ({"versus": None}, "supported"),
        ({"arm": "tree", "versus": None}, "unresolved"),
    ],
    ids=str,
)
def test_each_form_of_claim_gets_its_verdict(lab, terms, verdict):
    assert open_and_read_verdicts(lab, format_claim(**terms))["wins"]["verdict"] == verdict


def test_one_seed_gets_an_interval_over_examples(lab):
    row = open_and_read_verdicts(lab, seeds=[1])["wins"]
    test = stats.ttest_rel(duel.marks("forest", 1), duel.marks("tree", 1))
    assert list_statistics(row)[1:] == pytest.approx([*test.confidence_interval(), test.pvalue])
    assert (row["verdict"], row["interval_over"]) == ("supported", "examples")
    assert "covers examples only" in row["remarks"]


def test_a_fixed_baseline_is_compared_with_every_seed(lab):
    body = f'{RECORD_SCORES}\njob.scores("test", {{"mark": marks("rule", 9)}}, arm="rule", seed=0)'
    row = open_and_read_verdicts(lab, format_claim(versus="rule"), body=body)["wins"]
    assert row["estimate"] == pytest.approx(np.mean(build_score_matrix("forest") - duel.marks("rule", 9)))
    assert (row["seeds"], row["remarks"]) == (3, 'conditional on the one run of "rule"')


def test_a_claim_may_name_its_seeds_and_its_endpoint(lab):
    body = """
        for at, sign in {"best": 1, "last": -1}.items():
            job.scores("test", {"mark": sign * mark}, endpoint=at)
        """
    row = open_and_read_verdicts(lab, format_claim(seeds=[1, 3], endpoint="last"), body=body)["wins"]
    assert row["estimate"] == pytest.approx(
        np.mean(build_score_matrix("tree", [1, 3]) - build_score_matrix("forest", [1, 3]))
    )


@pytest.mark.parametrize(
    ("statistic", "score", "reference_metric"),
    [
        ("rmse", "mark", metrics.root_mean_squared_error),
        ("auc", "mark", metrics.roc_auc_score),
        ("macro_f1", "class", lambda y, marks: metrics.f1_score(y, marks > 0, average="macro")),
    ],
)
def test_statistics_take_their_true_values_from_the_split(lab, statistic, score, reference_metric):
    body = 'job.scores("test", {"mark": mark, "class": mark > 0})'
    row = open_and_read_verdicts(lab, format_claim(statistic=statistic, score=score, label="y"), body=body)[
        "wins"
    ]
    y = np.arange(240) % 2
    differences = [
        reference_metric(y, forest) - reference_metric(y, tree)
        for forest, tree in zip(build_score_matrix("forest"), build_score_matrix("tree"), strict=True)
    ]
    assert row["estimate"] == pytest.approx(np.mean(differences))


@pytest.mark.parametrize(
    ("group", "size", "remark"), [("ward", 4, None), ("site", 80, "one group holds 33% of the examples")]
)
def test_the_protocols_groups_cluster_the_interval(lab, group, size, remark):
    row = open_and_read_verdicts(lab, data=f'group = "{group}"')["wins"]
    expected = sealbook.compare(
        build_score_matrix("forest"), build_score_matrix("tree"), groups=np.arange(240) // size
    )
    assert list_statistics(row) == pytest.approx(list_statistics(vars(expected)))
    assert (row["n_groups"], row["remarks"]) == (240 // size, remark)


def test_holm_corrects_for_all_the_claims_and_an_incomplete_one_counts(lab):
    names = {"wins": {}, "by_a_little": {"margin": 0.2}, "lost": {"seeds": [1, 2, 7]}}
    rows = open_and_read_verdicts(lab, *(format_claim(name=name, **terms) for name, terms in names.items()))
    p = {name: row["p"] for name, row in rows.items()}
    assert rows["wins"]["p_adjusted"] == pytest.approx(3 * p["wins"])
    assert rows["by_a_little"]["p_adjusted"] == pytest.approx(max(3 * p["wins"], 2 * p["by_a_little"]))
    assert (rows["lost"]["verdict"], p["lost"]) == ("incomplete", None)


def test_alpha_sets_the_level(lab):
    row = open_and_read_verdicts(lab, top="alpha = 0.001")["wins"]
    assert row["low"] == pytest.approx(
        sealbook.compare(build_score_matrix("forest"), build_score_matrix("tree"), alpha=0.001).low
    )
    assert row["verdict"] == "unresolved"


def test_twenty_comparisons_of_noise_give_no_verdict(lab):
    body = """
        draws = np.random.default_rng([seed, arm == "forest"]).integers(0, 2, (20, 240))
        job.scores("test", {f"right{i}": draws[i] == test["y"] for i in range(20)})
        """
    rows = open_and_read_verdicts(
        lab, *(format_claim(name=f"c{i}", score=f"right{i}") for i in range(20)), body=body, seeds=[*range(5)]
    )
    assert [row["verdict"] for row in rows.values()] == ["unresolved"] * 20


@pytest.mark.parametrize(
    ("body", "note"),
    [
        (f'if arm == "forest": {RECORD_SCORES}', 'the arm "tree" has no scores "mark"'),
        (f'if (arm, seed) != ("tree", 2): {RECORD_SCORES}', 'the arm "tree" has no scores for seed 2'),
        (f"if seed != 3: {RECORD_SCORES}", "has no scores for seed 3"),
        (f'if arm == "forest" or seed == 1: {RECORD_SCORES}', 'the arm "tree" has no scores for seeds 2, 3'),
        (f'if seed == 2: job.diverged("nan")\n{RECORD_SCORES}', "has no scores for seed 2"),
        (f"mark[:2] = [np.nan, np.inf]\n{RECORD_SCORES}", "2 of the 240 scores of seed 1 of the arm"),
        ('job.scores("test", {"mark": list(map(str, mark))})', "The scores are text"),
        ('"mark"', 'no job recorded the score "mark" on "test"'),
    ],
)
def test_what_is_missing_makes_a_claim_incomplete_and_is_named(lab, body, note):
    row = open_and_read_verdicts(lab, body=body)["wins"]
    assert (row["verdict"], row["estimate"]) == ("incomplete", None)
    assert note in row["note"]
    assert note in lab.ok("results", "duel")


def test_a_diverged_seed_is_reported_missing_in_an_arm_that_no_grid_names(lab):
    body = 'if seed == 2: job.diverged("nan")\njob.scores("test", {"mark": mark}, arm=f"{arm}/pruned")'
    row = open_and_read_verdicts(lab, format_claim(arm="forest/pruned", versus="tree/pruned"), body=body)[
        "wins"
    ]
    assert (row["verdict"], "has no scores for seed 2" in row["note"]) == ("incomplete", True)


def test_the_only_non_diverged_seed_of_a_grid_is_not_treated_as_a_fixed_baseline(lab):
    body = (
        'if arm == "tree" and seed > 1: job.diverged("nan")\njob.scores("test", {"mark": mark}, arm=arm * 2)'
    )
    row = open_and_read_verdicts(lab, format_claim(arm="forestforest", versus="treetree"), body=body)["wins"]
    assert (row["verdict"], "has no scores for seeds 2, 3" in row["note"]) == ("incomplete", True)


def test_an_arm_whose_jobs_failed_is_not_taken_for_a_misspelling(lab):
    duel.write_study(lab, body=f'if arm == "tree": raise OSError\n{RECORD_SCORES}').call(
        "run", "duel.toml", "--open"
    )
    assert duel.read_verdicts(lab)["wins"]["note"] == 'jobs of "evaluate" have not finished'


def test_a_margin_that_no_data_could_cross_gets_a_remark(lab):
    claims = format_claim(name="points", margin=-1), format_claim(name="share", margin=-0.01)
    rows = open_and_read_verdicts(lab, *claims, body='job.scores("test", {"mark": mark > 0})')
    remarks = [rows[name]["remarks"] for name in ("points", "share")]
    assert remarks == ["no data could lie on both sides of the margin -1", None]


def test_a_failed_job_leaves_the_claim_incomplete_until_it_is_retried(lab):
    duel.write_study(
        lab, body=f'import os\nif seed == 3 and not os.path.exists("up"): raise OSError\n{RECORD_SCORES}'
    )
    assert lab.call("run", "duel.toml", "--open").code == 1
    assert duel.read_verdicts(lab)["wins"]["verdict"] == "incomplete"
    lab.write("up", "")
    lab.ok("run", "duel", "--retry")
    row = duel.read_verdicts(lab)["wins"]
    assert (row["verdict"], row["standing"], row["seeds"]) == ("supported", "confirmatory", 3)


def test_scores_that_do_not_vary_give_no_verdict(lab):
    row = open_and_read_verdicts(
        lab, body='job.scores("test", {"mark": np.full(240, 0.3 + 0.1 * (arm == "forest"))})'
    )["wins"]
    assert (row["verdict"], row["note"]) == ("unresolved", "the scores do not vary, so they give no verdict")


def test_a_jobs_reasons_reach_its_claims(lab):
    row = open_and_read_verdicts(lab, data='seen_before = "in a pilot"')["wins"]
    assert (row["standing"], row["reasons"]) == ("exploratory", "declared seen_before: in a pilot")


def test_a_sealed_copy_of_an_opened_study_shows_no_verdict(lab):
    open_and_read_verdicts(lab)
    lab.ok("run", "duel", "--as", "twin")
    assert list_statistics(duel.read_verdicts(lab, "twin")["wins"]) == [None] * 4
    assert lab.sql("SELECT * FROM scores WHERE study = 'twin'") == []
    lab.ok("run", "twin", "--open")
    assert duel.read_verdicts(lab, "twin")["wins"]["standing"] == "exploratory"


def test_running_again_computes_nothing_again(lab):
    open_and_read_verdicts(lab)
    events = lab.sql("SELECT * FROM events")
    lab.ok("run", "duel", "--open")
    assert lab.sql("SELECT * FROM events") == events


def test_an_archive_keeps_its_verdicts(lab, tmp_path):
    before = open_and_read_verdicts(lab)
    lab.ok("export", "-o", tmp_path / "duel.zip")
    imported_lab = type(lab)(tmp_path / "restored")
    imported_lab.ok("import", tmp_path / "duel.zip")
    assert duel.read_verdicts(imported_lab) == before
