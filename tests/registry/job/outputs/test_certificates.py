import json

import pytest

from tests.registry import toy


@pytest.fixture
def lab(lab, inline_jobs):
    return toy.write_study(lab, certified=True)


def read_policy_spec(lab):
    return json.loads(lab.column("SELECT spec FROM policies WHERE study = 'toy' AND name = 'safe'")[0])


def test_the_certificate_is_part_of_the_frozen_policy(populated_registry):
    # P[Binomial(300, 0.05) <= 3] is 0.0002; with 30 harms it is almost 1. The last candidate is never tried.
    order = [{"mask": mask} for mask in (14, 12, 8, 0)]
    certificate = {
        "loss": "harm",
        "alpha": 0.05,
        "delta": 0.05,
        "n": 300,
        "harmed": [0, 3, 30, 0],
        "order": order,
    }
    assert read_policy_spec(populated_registry)["mask"] == 12
    assert (
        read_policy_spec(populated_registry)["certificate"].items()
        >= (certificate | {"passed": 2, "choice": 1}).items()
    )
    assert {row["check"]: row["checked"] for row in populated_registry.json("audit")}["Certificates"] == 1


def test_the_cheapest_candidate_that_passed_is_chosen(lab):
    lab.edit("certified.py", '["harmed"])', '["harmed"], costs=[0.2, 0.6, 0.1, 0.0])')
    lab.ok("run", "toy.toml")
    assert read_policy_spec(lab)["mask"] == 14


@pytest.mark.parametrize(
    ("loss", "counts", "mask"),
    [("net", "repaired=[0, 0, 40, 0]", 0), ("error", "answered=[300, 20, 300, 300]", 14)],
)
def test_net_loss_counts_repairs_and_error_loss_counts_only_answered_examples(lab, loss, counts, mask):
    lab.edit("toy.toml", "delta = 0.05", f'delta = 0.05, loss = "{loss}"')
    assert "needs the counts" in lab.call("run", "toy.toml").err
    lab.edit("certified.py", '["harmed"])', f'["harmed"], {counts})')
    lab.ok("run", "toy.toml")
    assert read_policy_spec(lab)["mask"] == mask


def test_a_rule_that_answers_a_tenth_needs_ten_times_the_examples(lab):
    lab.edit("toy.toml", "delta = 0.05", 'delta = 0.05, loss = "error"')
    lab.edit("certified.py", '["harmed"])', '["harmed"], answered=[30, 300, 300, 300])')
    assert "got 0 of 30 wrong; 590 examples" in lab.ok("run", "toy.toml")  # 0.95 ** 59 < 0.05


def test_too_little_data_is_reported_by_plan_and_falls_back_to_the_full_model(lab):
    lab.edit("toy.toml", "alpha = 0.05", "alpha = 0.002")
    assert "1,497 would do" in lab.ok("plan", "toy.toml")
    lab.ok("run", "toy.toml")
    assert read_policy_spec(lab)["mask"] == 15
    assert "fell back: 300 examples cannot certify alpha 0.002" in lab.ok("results", "toy")


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("train.py", '"validation"', '"fresh"', 'stage "train" went on to train a model'),
        (
            "data.py",
            "slice(60, 100)",
            "slice(159, 162)",
            'stage "train" read 2 of them in split "validation"',
        ),
        (
            "certified.py",
            "def order(job):",
            'def order(job):\n    job.split("fresh")',
            "fit or order policies",
        ),
        ("certified.py", "def measure(job):", 'def measure(job):\n    job.policy("gate", 1)', "fit or order"),
        ("toy.toml", ', measured_by = ["measure"]', "", 'stage "measure" is not in measured_by'),
    ],
    ids=["training", "a few shared examples", "ordering", "fitting while measuring", "an undeclared reader"],
)
def test_examples_that_were_used_before_cannot_certify(study, file, old, new, expected):
    toy.write_study(study, certified=True).edit(file, old, new)
    result = study.call("run", "toy.toml")
    assert (result.code, expected in result.err) == (3, True), result.text
    assert study.sql("SELECT * FROM certificates") == []


def test_a_training_stage_listed_in_measured_by_is_still_refused(lab):
    lab.edit("train.py", '"validation"', '"fresh"')
    lab.edit("toy.toml", 'measured_by = ["measure"]', 'measured_by = ["measure", "train", "order"]')
    assert lab.call("run", "toy.toml").code == 3
