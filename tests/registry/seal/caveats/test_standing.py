import pytest

from tests.registry import toy
from tests.registry.toy import get_standings

DEFAULT_STANDINGS = {
    "validation_accuracy": ("development", None),
    "gain": ("confirmatory", None),
    "accuracy": ("prespecified", None),
}
OPENED_ONCE = ("exploratory", "examples opened 1 time before")


def change_data(lab, statement):
    lab.edit("data.py", "    return splits", f"    {statement}\n    return splits")


def test_a_first_opening_confirms_the_primary_result_even_through_a_stage_that_opens_nothing(study):
    study.ok("run", "toy.toml")
    assert get_standings(study) == {"validation_accuracy": ("development", None)}
    study.ok("run", "toy", "--open")
    assert get_standings(study) == DEFAULT_STANDINGS


def test_seen_before_makes_held_out_results_exploratory(study):
    study.edit("toy.toml", "[data]", '[data]\nseen_before = "a pilot used it"')
    study.ok("run", "toy.toml", "--open")
    expected = ("exploratory", "declared seen_before: a pilot used it")
    assert get_standings(study) == DEFAULT_STANDINGS | {"gain": expected, "accuracy": expected}


@pytest.mark.parametrize(
    "transformation",
    [
        "pass",
        'splits["test"] = {k: v[::-1] for k, v in splits["test"].items()}',
        'splits["test"] = {k: v.astype("float32") for k, v in splits["test"].items()}',
        'splits["test"] = {k: np.concatenate([v[:1], (v + 1)[1:]]) for k, v in splits["test"].items()}',
    ],
    ids=["reused", "shuffled", "re-typed", "one example in common"],
)
def test_a_second_study_on_a_copy_of_an_opened_split_is_exploratory(study, transformation):
    study.ok("run", "toy.toml", "--open")
    change_data(study, transformation)
    study.ok("run", "toy.toml", "--as", "second", "--open")
    assert get_standings(study, "second")["gain"] == OPENED_ONCE
    assert get_standings(study) == DEFAULT_STANDINGS
    assert study.column("SELECT study FROM openings ORDER BY study") == ["second", "toy"]
    assert "2 freezes share examples" in study.ok("audit", "toy")


def test_renaming_the_split_and_its_columns_does_not_reset_it(study):
    study.ok("run", "toy.toml", "--open")
    name = toy.write_one_stage(
        study, 'job.result("n", {1: len(job.split("exam")["a"])})', 'opens = ["exam"]', data=True
    )
    change_data(study, 'splits = {"exam": dict(zip("ab", splits["test"].values()))}')
    study.edit(name, '["test"]', '["exam"]')
    study.ok("run", name, "--open")
    assert get_standings(study, "one") == {"n": OPENED_ONCE}


def test_openings_are_counted_and_new_examples_start_at_zero(study):
    for name in ("a", "b", "c"):
        study.ok("run", "toy.toml", "--as", name, "--open")
    study.ok("run", "toy.toml", "--as", "fresh", "--set", "data.draw=1", "--open")
    assert get_standings(study, "c")["gain"] == ("exploratory", "examples opened 2 times before")
    assert get_standings(study, "fresh") == DEFAULT_STANDINGS


def test_another_studys_held_out_jobs_stay_hidden_until_this_one_is_opened(study):
    study.ok("run", "toy.toml", "--open")
    study.ok("run", "toy.toml", "--as", "second")
    assert "gain" not in get_standings(study, "second")
    assert study.sql("SELECT * FROM mask_outcomes WHERE study = 'second'") == []
    assert study.column("SELECT status FROM jobs WHERE study = 'second' AND held_out = 1") == ["pending"] * 2


def test_studies_frozen_before_any_opening_are_all_confirmatory_and_the_audit_counts_them(study):
    study.ok("run", "toy.toml", "--as", "a")
    study.ok("run", "toy.toml", "--as", "b", "--set", "train.epochs=1")
    study.ok("run", "a", "--open")
    study.ok("run", "b", "--open")
    assert get_standings(study, "a") == get_standings(study, "b") == DEFAULT_STANDINGS
    assert "2 freezes share examples" in study.ok("audit", "b")


def test_held_out_examples_in_the_studys_development_split_are_a_reason(study):
    change_data(study, 'splits["train"] = {"x": x[:103], "y": y[:103]}')
    for command in ("run", "plan"):  # both warn before the opening
        assert "will be exploratory: 3 examples" in study.ok(command, "toy.toml")
    study.ok("run", "toy.toml", "--open")
    assert get_standings(study)["gain"] == ("exploratory", "3 examples also in a development split")


@pytest.mark.parametrize("when", ["before the freeze", "before the opening", "afterwards"])
def test_another_studys_development_split_is_a_reason_only_before_the_opening(study, when):
    other = toy.write_one_stage(study, 'job.split("test")', data=True)
    study.edit(other, 'held_out = ["test"]', "")
    steps = [("run", "toy.toml"), ("run", "toy", "--open")]
    steps.insert(["before the freeze", "before the opening", "afterwards"].index(when), ("run", other))
    for step in steps:
        study.ok(*step)
    leaked_standing = ("exploratory", "60 examples also in a development split")
    assert get_standings(study)["gain"] == (
        DEFAULT_STANDINGS["gain"] if when == "afterwards" else leaked_standing
    )


def test_a_follow_up_needs_an_amendment_and_demotes_nothing_else(study):
    study.ok("run", "toy.toml", "--open")
    toy.add_follow_up(study)
    result = study.call("run", "toy", "--open")
    assert result.code == 3
    assert 'stage "follow_up" added' in result.err
    assert "follow_up (1)" in result.out
    assert study.column("SELECT study FROM studies") == ["toy"]

    study.ok("run", "toy", "--amend", "a reviewer asked")
    assert get_standings(study) == DEFAULT_STANDINGS
    study.ok("run", "toy", "--open")
    follow_up_standing = ("exploratory", "examples opened 1 time before; added or changed after opening")
    assert get_standings(study) == DEFAULT_STANDINGS | {"afterthought": follow_up_standing}
    assert get_standings(study, "toy@1") == DEFAULT_STANDINGS
    assert study.sql("SELECT study, version FROM openings ORDER BY 2") == [
        {"study": "toy", "version": v} for v in (1, 2)
    ]
    assert "amended: a reviewer asked" in study.ok("audit")


def test_changing_an_ancestor_after_the_opening_demotes_what_follows(study):
    study.ok("run", "toy.toml", "--open")
    study.ok("run", "toy", "--set", "train.epochs=2", "--amend", "shorter", "--open")
    assert get_standings(study)["gain"][0] == "exploratory"


def test_an_amendment_cannot_promote_a_result_or_take_back_a_declaration(study):
    study.ok("run", "toy.toml", "--open")
    study.edit("toy.toml", '["gain"]', '["gain", "accuracy"]')
    study.ok("run", "toy", "--amend", "it came out well", "--open")
    assert get_standings(study) == DEFAULT_STANDINGS
    assert len(study.sql("SELECT * FROM openings")) == 1

    study.edit("toy.toml", "[data]", '[data]\nseen_before = "oops"')
    study.ok("run", "toy", "--amend", "we had seen it")
    study.edit("toy.toml", 'seen_before = "oops"', "")
    study.ok("run", "toy", "--amend", "or had we")
    assert get_standings(study)["gain"] == ("exploratory", "declared seen_before: oops")


def test_a_rehearsal_is_development_under_the_stand_ins_name_and_opens_nothing(study):
    study.ok("run", "toy.toml", "--rehearse", "test=validation")
    assert set(get_standings(study).values()) == {("development", None)}
    assert study.sql("SELECT DISTINCT split, n FROM mask_outcomes") == [{"split": "validation", "n": 40}]
    assert study.column("SELECT n FROM results WHERE name = 'gain'") == [2]
    assert study.sql("SELECT * FROM openings") == []

    study.ok("run", "toy", "--rehearse", "test=train")
    assert study.column("SELECT DISTINCT split FROM mask_outcomes") == ["train"]
    study.ok("run", "toy", "--open")
    assert get_standings(study) == DEFAULT_STANDINGS
    assert study.column("SELECT DISTINCT split FROM mask_outcomes") == ["test"]
    assert study.call("run", "toy", "--rehearse", "test=validation").code == 3


@pytest.mark.parametrize("file", ["evaluate.py", "model.py"])
def test_source_edited_between_freeze_and_opening_gets_a_new_freeze_and_both_texts_are_kept(study, file):
    study.ok("run", "toy.toml")
    before = (study.directory / file).read_text()
    study.write(file, before + "# second thoughts\n")
    assert f"source {file} changed" in study.ok("run", "toy", "--open")

    freezes = study.column("SELECT freeze_sha256 FROM studies ORDER BY version")
    assert len(set(freezes)) == 2
    assert study.column("SELECT freeze_sha256 FROM openings") == freezes[1:]
    hashes = study.column("SELECT DISTINCT sha256 FROM sources WHERE path = :p", p=file)
    assert {study.ok("source", digest[:12]) for digest in hashes} == {before, before + "# second thoughts\n"}


def declare_seen_before_in_loader(lab, expression):
    lab.edit(
        "data.py",
        "    return splits",
        f"    return __import__('sealbook').Data(splits, seen_before={expression})",
    )


@pytest.mark.parametrize(
    ("protocol_text", "expected_text"), [("", "the loader knew it"), ("A pilot.", "A pilot.")]
)
def test_a_loader_may_declare_seen_before_and_the_protocol_takes_precedence(
    study, protocol_text, expected_text
):
    declare_seen_before_in_loader(study, "'the loader knew it'")
    study.edit("toy.toml", "[data]", f'[data]\nseen_before = "{protocol_text}"')
    assert f"seen_before: {expected_text.removesuffix('.')}.\n" in study.ok("plan", "toy.toml")
    study.ok("run", "toy.toml", "--open")
    expected = ("exploratory", f"declared seen_before: {expected_text}")
    assert get_standings(study) == DEFAULT_STANDINGS | {"gain": expected, "accuracy": expected}


def test_a_loaders_declaration_holds_where_the_stored_splits_are_used(study):
    study.edit("data.py", "draw=0", "path, draw=0")
    declare_seen_before_in_loader(study, "open(path).read()")
    (study.directory / "note").write_text("a pilot")
    study.ok("run", "toy.toml", "--data", "note")
    (study.directory / "note").unlink()
    assert "the stored splits are used" in study.ok("run", "toy", "--open")
    assert get_standings(study)["gain"] == ("exploratory", "declared seen_before: a pilot")
    assert study.column("SELECT DISTINCT version FROM results") == [1]


def test_a_loaders_declaration_must_be_text(study):
    declare_seen_before_in_loader(study, "True")
    result = study.call("plan", "toy.toml")
    assert result.code and "gave seen_before as bool" in result.text
