"""halfdrop-digits, shortened, through the registry."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import registry
from tests.analyses.halfdrop.samples import compute_reference_ece
from tests.runners.claims import assert_claim_covers_result, read_claims
from tests.runners.layerdrop import test_study as layerdrop
from tests.shared import copy_lab, shared_study

pytestmark = pytest.mark.usefixtures("inline_jobs")

SHORT_SETTINGS = ["train.epochs=3", "train.seed=[201, 202]", "time.steps=4", "time.passes=2"]


def build_set_options(*settings):
    return [word for setting in settings for word in ("--set", setting)]


@shared_study
def get_finished_study(lab):
    lab.ok("run", "halfdrop-digits", *build_set_options(*SHORT_SETTINGS), "--open")


@pytest.fixture
def study(tmp_path_factory):
    return get_finished_study(tmp_path_factory)


def select_rows(lab, view, where="1 = 1"):
    return lab.sql(f"SELECT * FROM {view} WHERE study = 'halfdrop-digits' AND {where}")


def read_artifact(lab, stage, name):
    [row] = select_rows(lab, "artifacts", f"stage = '{stage}' AND name = '{name}'")
    return registry.connect(lab.db).arrays(row["sha256"])


def test_results_start_with_the_primary_results_and_the_audit_is_clean(study):
    output = study.ok("results", "halfdrop-digits")
    expected_order = ["accuracy_change_pp", "ce_change", "time_saved_pct", "frozen_order", "Who is harmed"]
    assert sorted(expected_order, key=output.index) == expected_order
    assert [row["standing"] for row in select_rows(study, "results", "name = 'accuracy_change_pp'")] == [
        "confirmatory"
    ]
    study.ok("audit")


@pytest.mark.parametrize(
    ("claim", "result_name", "factor"),
    [("same_accuracy", "accuracy_change_pp", 100), ("worse_final_ce", "ce_change", 1)],
)
def test_a_claim_has_its_primary_results_estimate_and_an_interval_at_least_as_wide(
    study, claim, result_name, factor
):
    claim_row, [result] = read_claims(study)[claim], select_rows(study, "results", f"name = '{result_name}'")
    assert_claim_covers_result(claim_row, result, factor)
    assert claim_row["standing"] == "confirmatory"


def test_nothing_has_a_reason_or_a_remark(study):
    assert select_rows(study, "results", "coalesce(reasons, remarks) IS NOT NULL") == []


def test_every_run_is_scored_at_full_depth_and_its_change_is_repairs_minus_harms(study):
    outcomes = select_rows(study, "mask_outcomes")
    assert len(outcomes) == 16 * 2 * 2 * 2
    assert {(row["mask"], row["reference"]) for row in outcomes} == {(15, "subset0")}
    accuracy = {(r["arm"], r["seed"], r["endpoint"], r["split"]): r["accuracy"] for r in outcomes}
    for row in outcomes:
        change = row["accuracy"] - accuracy["subset0", row["seed"], row["endpoint"], row["split"]]
        assert change * row["n"] == pytest.approx(row["repaired"] - row["harmed"])
    assert any(row["harmed"] for row in outcomes)
    [primary_result] = select_rows(study, "results", "name = 'accuracy_change_pp'")
    changes = [
        accuracy["subset15", s, "selected", "test"] - accuracy["subset0", s, "selected", "test"]
        for s in (201, 202)
    ]
    assert primary_result["estimate"] == pytest.approx(100 * np.mean(changes))


def test_the_frozen_order_has_the_fewest_validation_errors(study):
    [policy] = select_rows(study, "policies", "name = 'order'")
    spec, errors = json.loads(policy["spec"]), np.zeros(16)
    for row in select_rows(study, "mask_outcomes", "split = 'validation' AND endpoint = 'selected'"):
        errors[int(row["arm"].removeprefix("subset"))] += round(row["n"] * (1 - row["accuracy"]))
    assert policy["freeze_sha256"]
    assert errors[spec["subsets"][1:-1]].sum() == min(score["errors"] for score in spec["scores"])
    assert [len(orders) for orders in (spec["scores"], *spec["seed_rankings"].values())] == [24, 24, 24]
    assert len({run["initial"] for run in (pairing["hashes"] for pairing in spec["pairing"])}) == 2


def test_flags_and_galleries_agree_with_the_counts(study):
    flags, gallery = (
        read_artifact(study, "compare", "flags_202_final"),
        read_artifact(study, "gallery", "gallery_202_final"),
    )
    [row] = select_rows(
        study, "mask_outcomes", "split = 'test' AND arm = 'subset15' AND seed = 202 AND endpoint = 'final'"
    )
    assert (flags["harmed"][15].sum(), flags["repaired"][15].sum()) == (row["harmed"], row["repaired"])
    is_subset15 = gallery["arm"] == "subset15"
    assert (gallery["category"][is_subset15] == "harmed").tolist() == flags["harmed"][
        15, gallery["index"][is_subset15]
    ].tolist()
    assert gallery["probabilities"].argmax(1).tolist() == gallery["prediction"].tolist()
    images = read_artifact(study, "gallery", "images")
    assert (
        images["label"][np.searchsorted(images["index"], gallery["index"])].tolist()
        == gallery["label"].tolist()
    )


def test_time_saved_comes_from_the_timed_passes(study):
    timings = select_rows(study, "timings")
    assert (len(timings), {row["items"] for row in timings}) == (16 * 2 * 2, {4})

    def get_median_seconds(arm, seed):
        return np.median([row["seconds"] for row in timings if (row["arm"], row["seed"]) == (arm, seed)])

    [saved] = select_rows(study, "results", "name = 'time_saved_pct'")
    ratios = [
        get_median_seconds("subset15", seed) / get_median_seconds("subset0", seed) for seed in (201, 202)
    ]
    assert saved["estimate"] == pytest.approx(100 * (1 - np.mean(ratios)))


@pytest.mark.usefixtures("one_core")
def test_telemetry_on_or_off_gives_identical_weights(study, tmp_path):
    study = copy_lab(study, tmp_path)
    overrides = build_set_options(
        *SHORT_SETTINGS, "train.telemetry_every=0", 'train.arm=["subset0", "subset15"]'
    )
    study.ok("run", "halfdrop-digits", "--as", "quiet", *overrides, "--until", "train")
    logged = study.sql(
        "SELECT DISTINCT study, step FROM metrics WHERE stage = 'train' AND name = 'telemetry/validation/ce'"
    )
    assert sorted((row["study"], row["step"]) for row in logged) == [
        ("halfdrop-digits", e) for e in (0, 1, 3)
    ]
    pairs = study.sql(
        "SELECT a.sha256 = b.sha256 AS same FROM checkpoints a JOIN checkpoints b "
        "USING (arm, seed, endpoint) WHERE a.study = 'halfdrop-digits' AND b.study = 'quiet'"
    )
    assert [bool(row["same"]) for row in pairs] == [True] * 8


@pytest.mark.usefixtures("one_core")
def test_diverged_runs_are_recorded_and_block_the_freeze(study, tmp_path):
    study = copy_lab(study, tmp_path)
    overrides = build_set_options(
        "train.epochs=1", "train.seed=[201]", "train.rate=1e20", "train.telemetry_every=0"
    )
    result = study.call("run", "halfdrop-digits", "--as", "wild", *overrides, "--until", "order")
    assert result.code == 1
    assert "16 of 16 runs diverged" in " ".join(result.text.split())
    statuses = study.sql("SELECT status FROM jobs WHERE study = 'wild' AND stage = 'train'")
    assert [row["status"] for row in statuses] == ["diverged"] * 16


@pytest.mark.usefixtures("one_core")
def test_after_layerdrop_on_the_same_digits_the_results_are_exploratory(tmp_path_factory, tmp_path):
    lab = copy_lab(layerdrop.get_finished_study(tmp_path_factory), tmp_path)
    overrides = build_set_options(
        "train.epochs=1", "train.seed=[201]", "train.telemetry_every=0", "time.steps=1"
    )
    lab.ok("run", "halfdrop-digits", *overrides, "--open")
    held_out = select_rows(lab, "results", "standing <> 'development'")
    assert {row["standing"] for row in held_out} == {"exploratory"}
    assert all("opened 1 time before" in row["reasons"] for row in held_out)


def read_run_logits(lab, split, arm, seed, endpoint):
    """Return a run's logits and labels, as tensors, and its frozen temperature."""
    run_filter = f"arm = '{arm}' AND seed = {seed} AND endpoint = '{endpoint}'"
    [outcome] = select_rows(lab, "mask_outcomes", f"split = '{split}' AND {run_filter}")
    [policy] = select_rows(lab, "policies", f"name = 'temperature' AND {run_filter}")
    stage, prefix = ("evaluate", "") if split == "test" else ("validate", "logits_")
    logits = torch.tensor(read_artifact(lab, stage, f"{prefix}{arm}_{seed}_{endpoint}")["logits"]).double()
    labels = torch.tensor(registry.connect(lab.db).arrays(outcome["arrays_sha256"])["labels"]).long()
    assert F.cross_entropy(logits, labels).item() == pytest.approx(outcome["ce"])
    return logits, labels, json.loads(policy["spec"])["temperature"]


def test_each_run_and_endpoint_has_a_frozen_temperature_that_is_best_on_validation(study):
    policies = select_rows(study, "policies", "name = 'temperature'")
    assert len({(row["arm"], row["seed"], row["endpoint"]) for row in policies}) == len(policies) == 64
    assert all(row["freeze_sha256"] for row in policies)
    assert {row["standing"] for row in select_rows(study, "results", "name = 'subset_temperature'")} == {
        "development"
    }
    for run in (("subset0", 201, "selected"), ("subset6", 202, "final"), ("subset15", 201, "final")):
        logits, labels, temperature = read_run_logits(study, "validation", *run)
        best = min(F.cross_entropy(logits / other, labels) for other in np.geomspace(0.05, 20, 300))
        assert F.cross_entropy(logits / temperature, labels) <= best + 1e-12


def test_the_scaled_results_divide_each_runs_test_logits_by_its_temperature(study):
    def get_seed_value(name, scaling=None):
        where = f"name = '{name}' AND labels ->> 'arm' = 'subset13' AND labels ->> 'endpoint' = 'final'"
        [row] = select_rows(
            study, "results", where + (f" AND labels ->> 'scaling' = '{scaling}'" if scaling else "")
        )
        assert row["standing"] == "prespecified"
        return json.loads(row["by_seed"])["202"]

    (base_logits, _, base_temperature), (logits, labels, subset_temperature) = (
        read_run_logits(study, "test", arm, 202, "final") for arm in ("subset0", "subset13")
    )
    ce = F.cross_entropy(logits / subset_temperature, labels).item()
    assert get_seed_value("subset_ce_scaled") == pytest.approx(ce)
    assert get_seed_value("ce_change_scaled") == pytest.approx(
        ce - F.cross_entropy(base_logits / base_temperature, labels).item()
    )
    for scaling, temperature in (("before", 1), ("after", subset_temperature)):
        p = (logits / temperature).softmax(1)
        brier = (p - F.one_hot(labels)).square().sum(1).mean().item()
        assert get_seed_value("subset_brier", scaling) == pytest.approx(brier)
        assert get_seed_value("subset_ece", scaling) == pytest.approx(
            compute_reference_ece(p.tolist(), labels.tolist())
        )
