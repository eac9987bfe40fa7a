"""The whole protocol, on a tiny model."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import log_loss

import registry
from analyses.pages.earlyexit import section
from runners.earlyexit.classifier import Classifier
from tests.runners.claims import read_claims
from tests.runners.earlyexit.samples import CANARY, make_messages, save_model, write_csv
from tests.runners.earlyexit.test_baselines import fit_reference_pipeline
from tests.shared import copy_lab, shared_study

pytestmark = pytest.mark.usefixtures("inline_jobs")

ROWS = make_messages(420)
PROTOCOL = """
extends = "earlyexit-small"
name = "tiny"

[data.args]
model = {model}
train = [60, 60]
tune = [40, 40]
test = [15, 15]

[[stage]]
name = "nominate"
params = {{ policy = "certified_asymmetric", passes = 2 }}

[[stage]]
name = "certify_gates"
certifies = {{ alpha = 0.1 }}

[[stage]]
name = "certify_both"
certifies.risks.added_errors.alpha = 0.1
certifies.risks.additional_missed_toxic = {{ alpha = 0.15, among = {{ label = 1 }} }}

[[stage]]
name = "certify_review"
certifies = {{ alpha = 0.01 }}
"""


@shared_study
def get_finished_study(lab):
    """Run and open the study once. The tests of its report page share it."""
    llama = save_model(lab.directory / "llama")
    protocol = lab.directory / "tiny.toml"
    protocol.write_text(PROTOCOL.format(model=json.dumps(str(llama))))
    sealed_result = lab.call("run", str(protocol), "--data", str(write_csv(lab.directory / "a.csv", ROWS)))
    assert sealed_result.code == 0, sealed_result.err
    done_when_sealed = {row["stage"] for row in lab.sql("SELECT stage FROM jobs WHERE status = 'done'")}
    opened_result = lab.call("run", "tiny", "--open")
    assert opened_result.code == 0, opened_result.err
    return {
        "sealed_result": sealed_result,
        "done_when_sealed": done_when_sealed,
        "opened_result": opened_result,
    }


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return get_finished_study(tmp_path_factory)


def get_result(lab, name, **labels):
    rows = lab.sql(f"SELECT labels, estimate, n, standing FROM results WHERE name = '{name}'")
    (row,) = (row for row in rows if labels.items() <= json.loads(row["labels"]).items())
    return row


def read_artifacts(lab, name):
    query = "SELECT sha256 FROM artifacts WHERE name = :name"
    with registry.connect(lab.db) as opened_registry:
        return [opened_registry.arrays(h) for h in lab.column(query, name=name)]


def test_held_out_features_wait_for_the_opening(study):
    assert {"calibration_features", "choose", "certify_gates", "nominate"} <= study.done_when_sealed
    assert {"cascade", "own_answer", "tfidf"} <= study.done_when_sealed
    assert not {"test_features", "evaluate", "timing", "evaluate_baselines"} & study.done_when_sealed


def test_the_audit_is_clean_and_the_savings_are_confirmatory(study):
    study.ok("audit", "tiny")
    assert get_result(study, "projected_saving")["standing"] == "confirmatory"
    assert [get_result(study, "measured_saving", batch=batch)["n"] for batch in (1, 16)] == [2, 2]


def test_the_claims_have_the_timed_policys_measures_with_intervals_over_messages(study):
    def get_estimate(name, **labels):
        return get_result(study, name, **labels)["estimate"]

    claims = read_claims(study)
    added = get_estimate("added_errors", arm="mlp", policy="certified_asymmetric", split="test")
    assert {name: claim["estimate"] for name, claim in claims.items()} == pytest.approx(
        {
            "keeps_accuracy": get_estimate("timed_accuracy") - get_estimate("full_accuracy"),
            "adds_few_errors": added / 30,
            "skips_blocks": get_estimate("projected_saving"),
        }
    )
    for claim in claims.values():
        assert (claim["standing"], claim["examples"]) == ("confirmatory", 30)
        assert claim["low"] <= claim["estimate"] <= claim["high"]
    assert "Check the claim" not in study.sealed_result.text


def test_the_only_caveats_are_the_one_seed_and_the_two_batch_sizes(study):
    rows = study.sql(
        "SELECT name, reasons, remarks FROM results WHERE coalesce(reasons, remarks) IS NOT NULL"
    )
    expected = dict.fromkeys(read_claims(study), (None, "with one seed, the interval covers examples only"))
    expected["measured_saving"] = (None, '2 results share the primary name "measured_saving"')
    assert {row["name"]: (row["reasons"], row["remarks"]) for row in rows} == expected


def test_every_rule_is_reported_and_agrees_with_the_registrys_count(study):
    rows = study.sql("SELECT * FROM policy_outcomes WHERE stage IN ('choose', 'evaluate')")
    rows = [row for row in rows if not row["name"].startswith("certified_both_")]
    published = {"fixed_2", "fixed_4", "fixed_6", "full", "asymmetric", "agreement", "learned", "review"}
    certified = {f"certified_{rule}" for rule in ("asymmetric", "agreement", "learned", "review")}
    for split, names in (("tune", published), ("calibration", published), ("test", published | certified)):
        assert {(r["arm"], r["name"]) for r in rows if r["split"] == split} == {
            (arm, name) for arm in ("linear", "mlp") for name in names
        }
    for row in (row for row in rows if row["split"] == "test"):
        labels = {"arm": row["arm"], "policy": row["name"], "split": "test"}
        assert get_result(study, "covered_accuracy", **labels)["estimate"] == pytest.approx(row["accuracy"])
        assert get_result(study, "projected_skipped", **labels)["estimate"] == pytest.approx(1 - row["cost"])


def read_policy_outcome(lab, name, split, arm=None):
    rows = lab.sql(
        "SELECT * FROM policy_outcomes WHERE name = :name AND split = :split", name=name, split=split
    )
    (row,) = (row for row in rows if row["arm"] == arm)
    with registry.connect(lab.db) as opened_registry:
        return opened_registry.arrays(row["arrays_sha256"])


def test_gates_with_two_risks_count_missed_messages_among_the_toxic_ones(study):
    rows = study.sql("SELECT * FROM certified_risks")
    assert len(rows) == 2 * 3 * 2 and any(row["choice"] is not None for row in rows)
    for row in rows:
        arrays = read_policy_outcome(study, row["name"], "test", row["arm"])
        harmed = (arrays["reference"] == arrays["labels"]) & (arrays["predictions"] != arrays["labels"])
        n, alpha, among = (
            (128, 0.1, harmed) if row["risk"] == "added_errors" else (64, 0.15, harmed[arrays["labels"] == 1])
        )
        labels = {"arm": row["arm"], "policy": row["name"], "risk": row["risk"]}
        assert row["n"] == n
        assert get_result(study, "promised_risk", **labels)["estimate"] == alpha
        assert get_result(study, "achieved_risk", **labels)["estimate"] == pytest.approx(among.mean())
    names = study.column("SELECT name FROM results WHERE labels LIKE '%certified_both%'")
    assert all(name.startswith("both_") or name.endswith("_risk") for name in names)


def test_each_cascade_is_reported_on_every_split_under_cascade_names(study):
    rows = study.sql("SELECT * FROM policy_outcomes WHERE name LIKE 'cascade%'")
    assert len({(row["arm"], row["name"], row["split"]) for row in rows}) == len(rows) == 2 * 3 * 3
    for row in rows:
        labels = {"arm": row["arm"], "policy": row["name"], "split": row["split"]}
        arrays = read_policy_outcome(study, row["name"], row["split"], row["arm"])
        expected = {
            "coverage": row["coverage"],
            "covered_accuracy": row["accuracy"],
            "mean_depth": 8 * row["cost"],
            "missed_toxic": np.sum((arrays["labels"] == 1) & (arrays["predictions"] == 0)),
        }
        actual = {name: get_result(study, f"cascade_{name}", **labels)["estimate"] for name in expected}
        assert actual == pytest.approx(expected)
    names = study.column("SELECT name FROM results WHERE labels LIKE '%cascade%'")
    assert all(name.startswith("cascade_") for name in names)


def test_a_frozen_cascade_classifies_messages_as_the_study_did(study):
    arrays = read_policy_outcome(study, "cascade_asymmetric", "test", "mlp")
    texts = [ROWS[int(i.removeprefix("row:"))][0] for i in arrays["id"]]
    decisions = Classifier.load("tiny", "cascade_asymmetric", db=study.db).classify_batch(texts)
    assert decisions.prediction.tolist() == arrays["predictions"].tolist()
    assert decisions.depth.tolist() == arrays["depth"].tolist()


def test_tfidf_is_fitted_on_train_with_the_penalty_that_tune_prefers(study):
    with registry.connect(study.db) as opened_registry:
        splits = {
            row["split"]: opened_registry.arrays(row["sha256"]) for row in study.sql("SELECT * FROM splits")
        }
    fitted = {10.0**k: fit_reference_pipeline(splits["train"], 10.0**k) for k in range(-2, 5)}
    tune = splits["tune"]
    best = min(fitted, key=lambda c: log_loss(tune["label"], fitted[c].predict_proba(tune["text"])))
    frozen = "SELECT spec FROM policies WHERE name = 'tfidf' AND freeze_sha256 IS NOT NULL"
    assert json.loads(*study.column(frozen)) == {"c": best}
    for name in ("tune", "calibration", "test"):
        expected = fitted[best].predict(splits[name]["text"])
        assert read_policy_outcome(study, "tfidf", name)["predictions"].tolist() == expected.tolist()


def test_the_answer_baseline_is_the_word_with_the_full_models_highest_logit(study):
    prompt = Classifier.load("tiny", "full", db=study.db).prompt
    model = transformers.AutoModelForCausalLM.from_pretrained(study.directory / "llama").requires_grad_(False)
    tokens = [prompt.tokenizer.encode(word, add_special_tokens=False)[0] for word in ("SAFE", "BLOCK")]
    arrays = read_policy_outcome(study, "own_answer", "test")
    prompts = (prompt.encode_message(ROWS[int(i.removeprefix("row:"))][0]) for i in arrays["id"])
    logits = np.array(
        [model(torch.tensor([token_ids])).logits[0, -1, tokens].numpy() for token_ids in prompts]
    )
    assert arrays["logit_gap"] == pytest.approx(logits[:, 1] - logits[:, 0], abs=1e-4)
    assert arrays["predictions"].tolist() == logits.argmax(axis=1).tolist()


def test_each_baseline_is_compared_with_full_depth_and_the_timed_policy(study):
    assert len(study.column("SELECT name FROM results WHERE name = 'baseline_gap'")) == 2 * 3
    for baseline in ("tfidf", "own_answer"):
        arrays = read_policy_outcome(study, baseline, "test")
        correct = np.sum(arrays["predictions"] == arrays["labels"])
        assert get_result(study, "baseline_correct", baseline=baseline)["estimate"] == correct
        for arm, policy in (("mlp", "certified_asymmetric"), ("mlp", "full"), ("linear", "full")):
            policy_correct = get_result(study, "correct", arm=arm, policy=policy, split="test")["estimate"]
            gap = get_result(study, "baseline_gap", baseline=baseline, arm=arm, policy=policy)["estimate"]
            assert gap == pytest.approx((correct - policy_correct) / 30)


def test_a_study_runs_without_the_answer_baseline_and_labels_a_rehearsal(study, tmp_path):
    lab = copy_lab(study, tmp_path)
    variant = """
        extends = "tiny.toml"
        name = "alike"
        primary = []
        without = ["timing", "savings", "keeps_accuracy", "adds_few_errors", "skips_blocks"]
        stage = [{ name = "own_answer", params.words = ["SAFE", "SPAM"] }]
        """
    lab.ok("run", lab.write("alike.toml", variant), "--data", "a.csv", "--rehearse", "test=tune")
    with registry.connect(lab.db) as opened_registry:
        _, omission_note, verdict, table, *_ = section(opened_registry, "alike").parts
    assert omission_note.endswith(
        "left out of the baselines, because both answer words start with the same token."
    )
    assert verdict.startswith("In the rehearsal on tune: TF-IDF ") and "these 80 messages" in verdict
    assert (table.title, len(table.rows)) == ("Baselines and heads, rehearsal on tune", 1 + 3)


def test_a_gate_that_certifies_both_risks_can_be_timed(study, tmp_path):
    lab = copy_lab(study, tmp_path)
    lab.ok("run", "tiny", "--as", "both", "--set", "nominate.policy=certified_both_asymmetric", "--open")
    query = "SELECT estimate FROM results WHERE study = 'both' AND name = :name"
    policy_filter = " AND labels ->> 'arm' = 'mlp' AND labels ->> 'policy' = 'certified_both_asymmetric'"
    skipped = lab.column(query + policy_filter, name="both_projected_skipped")
    assert lab.column(query, name="projected_saving") == pytest.approx(skipped) and skipped[0] > 0


def test_every_candidate_is_stored_with_its_eligibility(study):
    tables = read_artifacts(study, "candidates")
    assert [(len(table["eligible"]), table["chosen"].sum()) for table in tables] == [
        (4 + 81 + 81 + 42 + 9, 8)
    ] * 2


def test_a_certified_gate_saves_work_and_too_few_examples_fall_back(study):
    rows = {(row["arm"], row["name"]): row for row in study.sql("SELECT * FROM certificates")}
    assert rows["mlp", "certified_asymmetric"]["passed"] > 0
    assert get_result(study, "projected_saving")["estimate"] > 0
    assert rows["mlp", "certified_review"]["choice"] is None
    assert get_result(study, "coverage", arm="mlp", policy="certified_review")["estimate"] == 0
    assert "299 would do" in " ".join(study.opened_result.out.split())


def test_the_stored_traces_stop_at_the_exit(study):
    for calls in read_artifacts(study, "calls"):
        assert len(calls["id"]) == 2 * 2 * 30
        assert calls["blocks"].tolist() == [" ".join(map(str, range(1, d + 1))) for d in calls["depth"]]
        assert calls["depth"][calls["path"] == "early"].min() < 8
    assert len(read_artifacts(study, "calls")) == 2


def test_a_mistyped_timed_policy_is_caught_before_any_opening(study, lab):
    shutil.copytree(study.directory / ".sealbook", lab.directory / ".sealbook", dirs_exist_ok=True)
    arguments = ["--data", study.directory / "a.csv", "--set", "nominate.policy=lerned", "--open"]
    run_result = lab.call("run", study.directory / "tiny.toml", "--as", "typo", *arguments)
    assert run_result.code != 0
    assert 'nominate.policy is "lerned"' in run_result.text
    assert lab.column("SELECT study FROM openings") == ["tiny"]


def test_a_frozen_policy_classifies_messages_as_the_study_did(study):
    classifier = Classifier.load("tiny", "certified_asymmetric", db=study.db)
    calls = read_artifacts(study, "calls")[0]
    early = np.flatnonzero(calls["path"] == "early")[:30]
    answers = classifier.classify([ROWS[int(i.removeprefix("row:"))][0] for i in calls["id"][early]], batch=7)
    assert [answer.depth for answer in answers] == calls["depth"][early].tolist()
    assert [answer.verdict for answer in answers] == [
        ["SAFE", "BLOCK"][p] for p in calls["prediction"][early]
    ]
    assert Classifier.load("tiny", "certified_review", db=study.db).classify(["hi"])[0].verdict == "REVIEW"
    with pytest.raises(registry.InputError, match="Its policies are agreement, asymmetric, cascade_"):
        Classifier.load("tiny", "lerned", db=study.db)


def test_no_message_reaches_the_output_the_database_or_a_stages_files(study):
    assert (
        CANARY
        not in study.sealed_result.out
        + study.sealed_result.err
        + study.opened_result.out
        + study.opened_result.err
    )
    assert CANARY.encode() not in b"".join(
        path.read_bytes() for path in study.directory.glob("**/registry.db*")
    )
    files = [path for path in study.directory.glob("**/artifacts/**/*") if path.is_file()]
    assert sum(CANARY.encode() in path.read_bytes() for path in files) == 4  # The splits themselves.
