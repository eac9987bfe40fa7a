"""The reasons and remarks that come from how held-out jobs ran."""

import pytest

from registry import limits
from registry.db.seal.caveats import record_caveats
from registry.model.caveats import Caveat, Remark
from tests.lab import Lab
from tests.registry import projects, toy
from tests.registry.inline import SimulatedCrash, run_jobs_inline
from tests.registry.projects import READ_TEST, get_audited_standing

pytestmark = pytest.mark.usefixtures("inline_jobs")

READ_THRESHOLD = READ_TEST + 'value = int(Path("cut.txt").read_text())\n'
CRASH_UNTIL_FIXED = 'if not os.path.exists("mended"): raise OSError("a rate limit")\n'
TWO_ATTEMPTS_REMARK = '"evaluate" took more than one attempt (2 in all)'
CHANGED_FILE_REASON = "cut.txt changed or appeared after the examples were opened"


def write_threshold_project(lab, extra_code="", **keys):
    lab.write("cut.txt", "1")
    return projects.write_project(lab, evaluate=READ_THRESHOLD + extra_code, **keys)


def run_failing_then_fix(lab, *args):
    assert lab.call("run", "p.toml", *args).code == 1
    lab.write("mended", "")


def test_a_retry_after_a_crash_with_hidden_output_stays_confirmatory(any_lab):
    run_failing_then_fix(write_threshold_project(any_lab, CRASH_UNTIL_FIXED), "--open")
    any_lab.ok("logs", 2)
    any_lab.ok("run", "p", "--retry")
    assert get_audited_standing(any_lab) == ("confirmatory", None, TWO_ATTEMPTS_REMARK)


def test_a_retry_after_a_lost_attempt_stays_confirmatory(lab):
    with run_jobs_inline(crash_at=2), pytest.raises(SimulatedCrash):
        write_threshold_project(lab).call("run", "p.toml", "--open")
    lab.ok("run", "p")
    assert get_audited_standing(lab) == ("confirmatory", None, TWO_ATTEMPTS_REMARK)


def test_a_reveal_makes_later_attempts_and_their_descendants_exploratory(any_lab):
    lab = toy.write_study(any_lab)
    lab.edit("evaluate.py", "    best =", f"    import os\n    {CRASH_UNTIL_FIXED}    best =")
    assert lab.call("run", "toy.toml", "--open").code == 1
    assert "a rate limit" in lab.ok(
        "logs", *lab.column("SELECT job_id FROM jobs WHERE status = 'failed'"), "--reveal"
    )
    lab.write("mended", "")
    lab.ok("run", "toy", "--retry")
    assert toy.get_standings(lab)["gain"] == (
        "exploratory",
        'the output of an earlier attempt of "evaluate" was revealed',
    )


def test_a_reveal_after_the_job_has_finished_keeps_it_confirmatory(lab):
    run_failing_then_fix(write_threshold_project(lab, CRASH_UNTIL_FIXED), "--open")
    lab.ok("run", "p", "--retry")
    lab.ok("logs", 2, "--reveal")
    assert get_audited_standing(lab)[0] == "confirmatory"


def test_tuning_a_config_until_an_assertion_passes_is_exploratory(lab):
    run_failing_then_fix(write_threshold_project(lab, "assert value > 1"), "--open")
    lab.write("cut.txt", "2")
    lab.ok("run", "p", "--retry")
    assertion_reason = 'an earlier attempt of "evaluate" failed a check on held-out data'
    assert get_audited_standing(lab) == (
        "exploratory",
        f"{assertion_reason}; {CHANGED_FILE_REASON}",
        TWO_ATTEMPTS_REMARK,
    )


@pytest.mark.parametrize(
    ("threshold", "expected"), [("2", ("exploratory", CHANGED_FILE_REASON)), ("1", ("confirmatory", None))]
)
def test_after_a_crash_the_retry_must_read_the_frozen_bytes(any_lab, threshold, expected):
    run_failing_then_fix(write_threshold_project(any_lab, CRASH_UNTIL_FIXED), "--open")
    any_lab.write("cut.txt", "3")
    any_lab.write("cut.txt", threshold)
    any_lab.ok("run", "p", "--retry")
    assert get_audited_standing(any_lab)[:2] == expected


def test_a_file_that_appears_after_the_opening_is_a_reason(lab):
    run_failing_then_fix(projects.write_project(lab, evaluate=READ_THRESHOLD), "--open")
    lab.write("cut.txt", "1")
    lab.ok("run", "p", "--retry")
    assert get_audited_standing(lab)[:2] == ("exploratory", CHANGED_FILE_REASON)


def test_a_change_between_the_freeze_and_the_opening_is_named_and_only_a_remark(lab):
    write_threshold_project(lab).ok("run", "p.toml")
    lab.write("cut.txt", "2")
    assert "changed or appeared since the freeze: cut.txt" in lab.ok("run", "p", "--open")
    assert get_audited_standing(lab) == (
        "confirmatory",
        None,
        "cut.txt changed or appeared between the freeze and the opening",
    )


@pytest.mark.parametrize(("edit_time", "standing"), [("before", "confirmatory"), ("after", "exploratory")])
def test_a_change_is_a_reason_if_another_study_had_opened_the_examples(lab, edit_time, standing):
    write_threshold_project(lab).ok("run", "p.toml")
    lab.ok("run", toy.write_one_stage(lab, 'job.split("test")', 'opens = ["test"]', data=True))
    steps = [lambda: lab.write("cut.txt", "2"), lambda: lab.ok("run", "one", "--open")]
    for step in steps if edit_time == "before" else reversed(steps):
        step()
    lab.ok("run", "p", "--open")
    actual_standing, _, remarks = get_audited_standing(lab)
    assert (actual_standing, remarks.startswith("also frozen on these examples: one")) == (standing, True)


@pytest.mark.parametrize("limit", ["MAX_PROJECT_FILES", "MAX_SNAPSHOT_BYTES"])
@pytest.mark.parametrize("is_declared", [False, True])
def test_past_the_limits_a_file_must_be_declared_to_be_covered(lab, monkeypatch, limit, is_declared):
    monkeypatch.setattr(limits, limit, 3)
    lab.write("deep/cut.txt", "1000")
    body, keys = READ_THRESHOLD.replace("cut", "deep/cut"), 'files = ["deep"]' * is_declared
    projects.write_project(lab, evaluate=body, evaluate_keys=keys).ok("run", "p.toml", "--open")
    assert get_audited_standing(lab) == (
        "confirmatory",
        None,
        None if is_declared else "the freeze did not cover deep/cut.txt",
    )


def test_a_file_outside_the_freeze_that_changes_between_attempts_is_a_reason(tmp_path):
    body = f'sys.path.insert(0, "../common")\nimport cut\n{READ_TEST}{CRASH_UNTIL_FIXED}'
    lab = projects.write_project(Lab(tmp_path / "project"), evaluate=body)
    lab.write("../common/cut.py", "AT = 1")
    run_failing_then_fix(lab, "--open")
    lab.write("../common/cut.py", "AT = 22")
    lab.ok("run", "p", "--retry")
    assert get_audited_standing(lab)[:2] == (
        "exploratory",
        CHANGED_FILE_REASON.replace("cut.txt", "../common/cut.py"),
    )


@pytest.mark.parametrize(("threshold", "standing"), [(None, "confirmatory"), ("2", "exploratory")])
def test_a_config_that_the_evaluation_writes_back_must_still_be_the_frozen_one(lab, threshold, standing):
    lab.write("cut.yaml", "1")
    body = 'value = int(Path("cut.yaml").read_text())\nPath("cut.yaml").write_text(f"{value}\\n")\n'
    run_failing_then_fix(projects.write_project(lab, evaluate=READ_TEST + body + CRASH_UNTIL_FIXED), "--open")
    if threshold:
        lab.write("cut.yaml", threshold)
    lab.ok("run", "p", "--retry")
    assert get_audited_standing(lab)[0] == standing


def test_a_file_that_a_scoring_subprocess_writes_adds_no_caveat(lab):
    body = 'os.system("echo 1 > scores.json")\nvalue = json.loads(Path("scores.json").read_text())'
    projects.write_project(lab, evaluate=READ_TEST + body).ok("run", "p.toml", "--open")
    assert get_audited_standing(lab) == ("confirmatory", None, None)


@pytest.mark.parametrize("final_threshold", ["1", "2"], ids=["put back", "left"])
def test_a_cache_made_from_a_config_tuned_after_the_opening_is_a_reason(lab, final_threshold):
    lab.write("cut.txt", "1")
    body = """
if not os.path.exists("cache.txt"):
    cut = Path("cut.txt").read_text()
    if cut == "2":
        Path("cache.txt").write_text(cut)
    raise OSError("a rate limit")
value = int(Path("cache.txt").read_text())
"""
    run_failing_then_fix(projects.write_project(lab, evaluate=READ_TEST + body), "--open")
    lab.write("cut.txt", "2")
    run_failing_then_fix(lab, "--retry")
    lab.write("cut.txt", final_threshold)
    lab.ok("run", "p", "--retry")
    assert get_audited_standing(lab)[:2] == ("exploratory", CHANGED_FILE_REASON)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("local.yaml", "an earlier attempt read local.yaml, removed before the retry"), ("broken.pkl", None)],
)
def test_removing_a_frozen_config_before_a_retry_is_a_reason_but_removing_a_cache_is_not(lab, name, reason):
    lab.write(name, "1")
    body = f'if os.path.exists("{name}"): Path("{name}").read_text()\n'
    run_failing_then_fix(projects.write_project(lab, evaluate=READ_TEST + body + CRASH_UNTIL_FIXED), "--open")
    (lab.directory / name).unlink()
    for _ in range(2):
        lab.ok("run", "p", "--retry")
    assert (projects.count_attempts(lab), get_audited_standing(lab)[1]) == (3, reason)


def test_a_retry_that_imports_from_another_checkout_is_exploratory(tmp_path, monkeypatch):
    body = 'sys.path.insert(0, os.environ["SOURCE"])\nsys.modules.pop("cut", None)\nimport cut\n'
    lab = projects.write_project(Lab(tmp_path / "project"), evaluate=body + READ_TEST + CRASH_UNTIL_FIXED)
    for directory in ("src", "../tuned/src"):
        lab.write(f"{directory}/cut.py", "AT = 1")
    monkeypatch.setenv("SOURCE", "src")
    run_failing_then_fix(lab, "--open")
    monkeypatch.setenv("SOURCE", "../tuned/src")
    lab.ok("run", "p", "--retry")
    assert get_audited_standing(lab)[:2] == (
        "exploratory",
        CHANGED_FILE_REASON.replace("cut.txt", "../tuned/src/cut.py"),
    )


READ_CACHED_FEATURES = """
if not os.path.exists("features.npy"):
    np.save("features.npy", job.split("test")["x"])
value = len(np.load("features.npy"))
"""
REHEARSAL_FILE_REMARK = "a held-out job read features.npy, which a rehearsal wrote"
UNREAD_SPLIT_REASON = 'no job behind it read the opened split "test"'


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (READ_CACHED_FEATURES, ("exploratory", UNREAD_SPLIT_REASON, REHEARSAL_FILE_REMARK)),
        (READ_TEST + READ_CACHED_FEATURES, ("confirmatory", None, REHEARSAL_FILE_REMARK)),
        (
            'np.save("features.npy", job.split("test")["x"])\n' + READ_CACHED_FEATURES,
            ("confirmatory", None, None),
        ),
    ],
    ids=["in place of the split", "beside the split", "overwritten"],
)
def test_caveats_depend_on_how_a_held_out_job_uses_a_rehearsals_cache(lab, body, expected):
    projects.write_project(lab, evaluate=body)
    assert "the rehearsal left features.npy" in lab.ok("run", "p.toml", "--rehearse", "test=validation")
    lab.ok("run", "p", "--open")
    assert get_audited_standing(lab) == expected


def test_a_retry_may_use_the_cache_that_its_first_attempt_made_from_the_split(lab):
    run_failing_then_fix(
        projects.write_project(
            lab, evaluate=READ_CACHED_FEATURES + 'print("score", value)\n' + CRASH_UNTIL_FIXED
        ),
        "--open",
    )
    assert "features.npy" not in str(lab.sql("SELECT * FROM written_file"))
    (lab.directory / "mended").unlink()
    # Reading the cache also exposes the job, so its output is hidden.
    assert "score 60" not in lab.call("run", "p", "--retry").text
    lab.write("mended", "")
    lab.ok("run", "p", "--retry")
    assert get_audited_standing(lab)[:2] == ("confirmatory", None)


def test_an_evaluation_on_the_wrong_split_is_exploratory(lab):
    projects.write_project(lab, evaluate='job.split("validation")').ok("run", "p.toml", "--open")
    assert get_audited_standing(lab) == ("exploratory", UNREAD_SPLIT_REASON, None)


def test_a_stale_rehearsal_runs_again_and_makes_no_version(lab):
    write_threshold_project(lab).ok("run", "p.toml", "--rehearse", "test=validation")
    for threshold in (2, 1):
        lab.write("cut.txt", str(threshold))
        assert ("file cut.txt changed" in lab.ok("run", "p", "--rehearse", "test=validation")) == (
            threshold == 2
        )
        assert lab.sql("SELECT study, estimate FROM results") == [{"study": "p", "estimate": threshold}]
    assert projects.count_attempts(lab) == 3


def test_training_on_the_loaders_file_gets_a_warning_and_a_remark_but_shared_settings_do_not(lab):
    settings = 'Path("settings.json").read_text(), Path("classes.txt").read_text()\n'
    projects.write_project(lab, settings + 'Path("all.csv").read_text()')
    lab.edit(
        "data.py",
        "    y =",
        f"    from pathlib import Path\n    {settings}    x = np.loadtxt('all.csv').reshape(-1, 4)\n    y =",
    )
    lab.write("all.csv", "\n".join(map(str, range(1840))))
    lab.write("settings.json", '{"a": 1, "b": 2}')
    lab.write("classes.txt", "no\nyes\n")
    remark = '"train" read the loader\'s data file all.csv before the opening'
    assert f"Warning: {remark}" in lab.ok("run", "p.toml")
    lab.ok("run", "p", "--open")
    assert get_audited_standing(lab) == ("confirmatory", None, remark)


def test_a_diverged_ancestor_is_a_remark(lab):
    projects.write_project(
        lab, 'if job.params["seed"] == 2: job.diverged("NaN")', train_keys="grid.seed = [1, 2]"
    )
    lab.ok("run", "p.toml", "--open")
    assert get_audited_standing(lab) == ("confirmatory", None, '1 job of "train" diverged')


def test_a_study_that_reuses_a_held_out_job_gets_its_reasons_too(lab):
    write_threshold_project(lab, "assert os.path.exists('mended')").ok("run", "p.toml", "--as", "other")
    run_failing_then_fix(lab, "--open")
    lab.ok("run", "p", "--retry")
    lab.ok("run", "other", "--open")
    assert get_audited_standing(lab, "other")[:2] == get_audited_standing(lab)[:2] != ("confirmatory", None)


def test_the_audit_detects_a_missing_or_forged_caveat_in_a_valid_ledger(any_lab, monkeypatch):
    lab = write_threshold_project(any_lab, "assert os.path.exists('mended')")
    lab.ok("run", "p.toml", "--as", "other", "--set", "data.draw=1")
    run_failing_then_fix(lab, "--open")
    with monkeypatch.context() as patch:
        patch.setattr("registry.seal.caveats.at_commit.record_caveats", lambda *_: None)
        assert "job 4 in p v1 do not follow from the record" in lab.call("run", "p", "--retry").out
    lab.ok("run", "other", "--open")
    with lab.open_registry() as registry, registry.db.write() as connection:
        record_caveats(connection, "forged", 1, {2: [Caveat.from_facts(Remark.NEAR_DUPLICATES, n=1)]})
    assert "job 2 in other v1 do not follow from the record" in lab.call("audit", "other").out
