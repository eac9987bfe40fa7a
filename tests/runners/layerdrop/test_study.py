"""The whole study through the registry, on the digits and at a toy size."""

import json
import statistics

import pytest

from analyses.layerdrop.random_drop import MaskTotals, expected_scores
from tests.runners.claims import assert_claim_covers_result, read_claims
from tests.runners.depth import idx_files
from tests.shared import shared_study

# One residual run diverges, and so does every run of the plain arm. H1 and H4 name the seeds that are left.
PROTOCOL = """
name = "toy"
extends = "layerdrop-certified"
without = ["tune", "rates"]

[data]
load = "toy.py:load"
args = {{ certification = 400, shift = {shift} }}
seen_before = ""

[[claim]]
name = "h1_cheaper_deletion"
seeds = [2, 3]

[[claim]]
name = "h4_more_additive"
seeds = [2, 3]

[[claim]]
name = "h1_on_every_seed"
score = "panel_excess_ce"
arm = "sd_decreasing"
versus = "residual"
endpoint = "selected"
expect = "lower"

[[claim]]
name = "h5_for_the_control"
score = "correct"
arm = "residual/router"
versus = "residual/shuffled"
endpoint = "selected"
expect = "higher"

[[stage]]
name = "train"
run = "toy.py:train"
needs = []
grid = {{ arm = ["plain", "residual", "sd_decreasing"], seed = [1, 2, 3] }}
params.hidden = [48, 40, 32, 24, 16]
params.epochs = 15
params.rates = {{ plain = 1e9, residual = 0.05, sd_decreasing = 0.05 }}

[[stage]]
name = "strata"
params = {{ bins = 2, min_images = 2 }}

[[stage]]
name = "choose"
params = {{ tolerance = 0.01, patch = 2, min_leaf = 20 }}

[[stage]]
name = "order"
params = {{ alpha = 0.08 }}

[[stage]]
name = "certify"
certifies = {{ alpha = 0.08 }}

[[stage]]
name = "resilience"
params = {{ rounds = 20 }}

[[stage]]
name = "latency"
params = {{ single_images = 7 }}
"""
CODE = """
from runners.depth.data import digits
from runners.layerdrop import training


def load(certification, shift):
    splits = digits(certification=certification)
    splits["test"]["label"] = (splits["test"]["label"] + shift) % 10
    return splits


def train(jobs):
    for job in jobs:
        if (job.params["arm"], job.params["seed"]) == ("residual", 1):
            job.params["rates"] = {"residual": 1e9}
    training.train(jobs)
"""
TRAINED_RUNS = [
    ("residual", 2),
    ("residual", 3),
    ("sd_decreasing", 1),
    ("sd_decreasing", 2),
    ("sd_decreasing", 3),
]
POLICIES_QUERY = "SELECT name, arm, seed, endpoint, spec FROM policies ORDER BY 1, 2, 3, 4"


def write_toy_protocol(lab, shift=0):
    lab.write("toy.py", CODE)
    return lab.write("toy.toml", PROTOCOL.format(shift=shift))


@shared_study
def get_finished_study(lab):
    return {"run_output": lab.ok("run", write_toy_protocol(lab), "--open")}


@pytest.fixture
def study(tmp_path_factory):
    return get_finished_study(tmp_path_factory)


def get_result(lab, name, **labels):
    expected_labels = {"arm": "sd_decreasing", "endpoint": "selected"} | labels
    rows = lab.sql(f"SELECT * FROM results WHERE name = '{name}'")
    (row,) = (row for row in rows if parse_json_column(row["labels"]) == expected_labels)
    return row | {"by_seed": {int(seed): value for seed, value in parse_json_column(row["by_seed"]).items()}}


def parse_json_column(column):
    return json.loads(column) if isinstance(column, str) else column


def test_each_trained_state_has_one_test_row_per_mask(study):
    rows = study.sql(
        "SELECT arm, seed, endpoint, mask FROM mask_outcomes WHERE split = 'test' AND scope = 'branches' "
        "ORDER BY 1, 2, 3, 4"
    )
    expected = [
        (*run, end, mask) for run in TRAINED_RUNS for end in ("final", "selected") for mask in range(16)
    ]
    assert [tuple(row.values()) for row in rows] == expected


def test_there_is_one_primary_result_per_hypothesis(study):
    rows = study.sql("SELECT name, standing FROM results WHERE primary_rank IS NOT NULL ORDER BY 1")
    assert [tuple(row.values()) for row in rows] == [
        ("h1_damage", "confirmatory"),
        ("h2_resilience", "confirmatory"),
        ("h3_direction", "development"),
        ("h4_interactions", "confirmatory"),
        ("h5_routing", "confirmatory"),
    ]
    assert all(row["name"] in study.run_output for row in rows)


def test_the_h1_contrast_pairs_equal_seeds_and_shows_the_diverged_one_as_missing(study):
    rows = study.sql(
        "SELECT arm, seed, avg(CASE WHEN mask <> 15 THEN ce END) - avg(CASE WHEN mask = 15 THEN ce END) "
        "AS excess FROM mask_outcomes WHERE split = 'test' AND scope = 'branches' AND endpoint = 'selected' "
        "AND mask IN (3, 5, 6, 9, 10, 12, 15) GROUP BY 1, 2"
    )
    excess = {(row["arm"], row["seed"]): row["excess"] for row in rows}
    expected = {
        seed: pytest.approx(excess["sd_decreasing", seed] - excess["residual", seed]) for seed in (2, 3)
    }
    actual = get_result(study, "h1_damage")
    assert actual["by_seed"] == {1: None, **expected}
    assert (actual["n"], actual["note"]) == (2, "seed 1: no finished run of residual")


@pytest.mark.parametrize(
    ("claim", "result_name"),
    [
        ("h1_cheaper_deletion", "h1_damage"),
        ("h4_more_additive", "h4_interactions"),
        ("h5_routing_helps", "h5_routing"),
    ],
)
def test_a_claim_has_its_primary_results_estimate_and_an_interval_at_least_as_wide(study, claim, result_name):
    claim_row = read_claims(study)[claim]
    assert_claim_covers_result(claim_row, get_result(study, result_name))
    assert (claim_row["standing"], claim_row["examples"]) == ("confirmatory", 360)
    assert "Audit of toy: clean" in study.run_output


@pytest.mark.parametrize("claim", ["h1_on_every_seed", "h5_for_the_control"])
def test_a_claim_that_needs_the_diverged_run_is_incomplete(study, claim):
    claim_row = read_claims(study)[claim]
    assert claim_row["verdict"] == "incomplete"
    assert "seed 1" in claim_row["note"]


def test_an_arm_that_always_diverges_has_null_results(study):
    actual = get_result(study, "panel_accuracy", arm="plain")
    assert (actual["estimate"], actual["by_seed"]) == (None, {1: None, 2: None, 3: None})


def test_a_mask_without_the_head_has_no_coverage_accuracy_ce_or_cost(study):
    rows = study.sql(
        "SELECT DISTINCT coverage, accuracy, ce, macs FROM mask_outcomes WHERE scope = 'layers' AND mask < 32"
    )
    assert rows == [{"coverage": 0, "accuracy": None, "ce": None, "macs": 0}]


def test_dropping_each_branch_half_the_time_is_the_mean_of_the_sixteen_masks(study):
    where = "split = 'test' AND arm = 'sd_decreasing' AND seed = 1 AND endpoint = 'selected'"
    (mean,) = study.sql(f"SELECT avg(accuracy) AS a FROM mask_outcomes WHERE {where} AND scope = 'branches'")
    actual = get_result(study, "random_drop_accuracy", eligible="branches", probability=0.5)
    assert actual["by_seed"][1] == pytest.approx(mean["a"])
    totals = MaskTotals.from_rows(
        study.sql(f"SELECT * FROM mask_outcomes WHERE {where} AND scope = 'layers'")
    )
    assert expected_scores(totals, ["head"], 0.3).coverage == pytest.approx(0.7)


def test_a_static_policy_scores_as_its_mask_and_the_shuffle_costs_what_the_router_does(study):
    rows = study.sql(
        "SELECT o.accuracy - m.accuracy AS gap, o.harmed - m.harmed AS harm FROM policy_outcomes o "
        "JOIN policies p USING (name, arm, seed, endpoint) "
        "JOIN mask_outcomes m USING (arm, seed, endpoint, split) "
        "WHERE o.name = 'static' AND m.scope = 'branches' AND m.mask = p.spec ->> 'mask'"
    )
    assert rows == [{"gap": 0, "harm": 0}] * 10
    router, shuffled = (
        get_result(study, "policy_mac_saving", policy=name) for name in ("router", "shuffled")
    )
    assert router["by_seed"] == shuffled["by_seed"]
    assert router["estimate"] > 0


def test_finite_differences_have_far_larger_errors_in_tf32_than_in_float64(study):
    exact, rounded = (
        get_result(study, "difference_error", direction="deletion", step=0.001, precision=precision)[
            "estimate"
        ]
        for precision in ("float64", "tf32")
    )
    assert exact < 0.005 < rounded


def test_latency_keeps_every_pass_and_reports_the_median(study):
    rows = study.sql("SELECT name, arm, seed, seconds FROM timings WHERE name NOT LIKE 'single%'")
    assert len(rows) == len(TRAINED_RUNS) * 4 * 3
    passes = [
        r["seconds"] for r in rows if (r["name"], r["arm"], r["seed"]) == ("router", "sd_decreasing", 2)
    ]
    assert get_result(study, "latency_seconds", policy="router")["by_seed"][2] == statistics.median(passes)


def test_single_images_are_timed_by_every_method_and_reported_for_one_image(study):
    rows = study.sql("SELECT * FROM timings WHERE name LIKE 'single%' AND arm = 'sd_decreasing' AND seed = 2")
    assert {(row["items"], parse_json_column(row["labels"])["batch"]) for row in rows} == {(7, 1)}
    medians = {
        policy: statistics.median(row["seconds"] for row in rows if row["name"] == f"single_{policy}")
        for policy in ("full", "static", "router", "shuffled")
    }
    for policy, seconds in medians.items():
        actual = [
            get_result(study, f"single_image_{name}", policy=policy)["by_seed"][2]
            for name in ("seconds", "ratio", "changed_predictions")
        ]
        assert actual == pytest.approx([seconds / 7, seconds / medians["full"], 0])


def test_certificates_count_the_certification_split_and_some_save_work(study):
    counted = study.sql(
        "SELECT p.spec, m.harmed, m.repaired "
        "FROM policies p JOIN mask_outcomes m USING (arm, seed, endpoint) "
        "WHERE p.name = 'static_certified' AND m.split = 'certification' "
        "AND m.mask = p.spec ->> 'mask' AND m.mask < 15"
    )
    assert counted
    for row in counted:
        certificate = parse_json_column(row["spec"])["certificate"]
        chosen = [certificate[counts][certificate["choice"]] for counts in ("harmed", "repaired")]
        assert (certificate["n"], chosen) == (400, [row["harmed"], row["repaired"]])
    assert "static_certified" in study.run_output


def test_changing_the_test_labels_changes_no_policy(study, lab, inline_jobs):
    lab.ok("run", write_toy_protocol(lab, shift=1), "--open")
    assert (
        get_result(lab, "full_accuracy")["estimate"]
        < 0.1
        < 0.8
        < get_result(study, "full_accuracy")["estimate"]
    )
    assert lab.sql(POLICIES_QUERY) == study.sql(POLICIES_QUERY) != []


@pytest.mark.parametrize("variant", ["", "-small", "-fixed-rates", "-certified", "-certified-small"])
def test_every_mnist_protocol_plans(lab, variant):
    directory = idx_files.write_idx_files(lab.directory / "images", idx_files.make_idx_arrays(train=7200))
    plan_result = lab.call("plan", f"layerdrop{variant}", "--data", str(directory))
    output = plan_result.text
    assert plan_result.code == 0, output
    assert ("tune" in output) == (variant != "-fixed-rates")
    assert ("certify" in output) == ("certified" in variant)
    assert "incomplete" not in output
