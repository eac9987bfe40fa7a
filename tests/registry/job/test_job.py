import json

import pytest

import registry
from tests.registry import projects, toy

pytestmark = pytest.mark.usefixtures("inline_jobs")


def test_nan_infinity_and_undefined_are_stored_distinctly_from_finite_values(any_lab):
    body = """
        for step, loss in enumerate([0.05, float("nan"), np.inf, -np.float32("inf"), None]):
            job.log({"loss": loss}, step=step)
        job.log({"zero": -0.0, "count": np.int64(3), "flag": True, "tiny": 5e-324, "third": 1 / 3})
        """
    reader = '[[stage]]\nname = "read"\nrun = "read.py:read"\nneeds = ["work"]'
    any_lab.write(
        "read.py", 'def read(job):\n    job.policy("seen", repr(job.input("work").history("loss")))'
    )
    any_lab.ok("run", toy.write_one_stage(any_lab, body, more=reader))
    from_clause = "FROM metrics WHERE name = 'loss'"
    assert any_lab.column(f"SELECT value {from_clause} AND value < 0.1") == [0.05]
    assert any_lab.column(f"SELECT avg(value) {from_clause}") == [0.05]
    output = any_lab.ok("sql", f"SELECT kind, value {from_clause} ORDER BY step", "--format", "json")
    rows = json.loads(output, parse_constant=pytest.fail)
    assert [row["kind"] for row in rows] == ["finite", "nan", "inf", "-inf", "undefined"]
    assert [row["value"] for row in rows] == [0.05, None, None, None, None]
    assert any_lab.column("SELECT value FROM metrics WHERE name = 'third'") == [1 / 3]
    (history_text,) = any_lab.column("SELECT spec FROM policies")
    assert all(f"value={value})" in history_text for value in (0.05, "nan", "inf", "-inf", None))


def test_a_contrast_with_unequal_seeds_reports_the_missing_count(lab):
    body = 'job.result("gap", registry.paired({1: 3.0, 2: 4.0, 3: 9.0}, {2: 1.0, 1: 1.0, 4: 0.0}))'
    output = lab.ok("run", toy.write_one_stage(lab, body))
    assert lab.sql("SELECT estimate, n, missing FROM results") == [{"estimate": 2.5, "n": 2, "missing": 2}]
    assert "2/4" in output


def test_verdicts_follow_the_interval_and_the_prediction(any_lab):
    body = """
        job.result("a", {1: 1.0, 2: 1.01}, predicted="positive")
        job.result("b", {1: 1.0, 2: 1.01}, predicted="negative")
        job.result("c", {1: -1.0, 2: -1.01}, predicted="negative")
        job.result("d", {1: 1.0, 2: 2.0}, predicted="positive")
        job.result("e", {1: 1.0}, predicted="positive")
        job.result("f", {1: None}, note="no support")
        job.result("g", {1: 0.1, 2: 0.1}, predicted="positive")
        """
    any_lab.ok("run", toy.write_one_stage(any_lab, body))
    verdicts = ["supported", "opposite", "supported", "unresolved", "unresolved", None, "unresolved"]
    assert any_lab.column("SELECT verdict FROM results ORDER BY name") == verdicts
    assert any_lab.sql("SELECT estimate, low FROM results WHERE name = 'f'") == [
        {"estimate": None, "low": None}
    ]


@pytest.mark.backend_specific
def test_a_prediction_with_a_missing_seed_is_incomplete(any_lab):
    body = """
        finite = {1: 1.0, 2: 1.01, 3: 1.02}
        job.result("diverged", finite | {4: np.nan, 5: -np.inf}, predicted="positive")
        job.result("unpaired", finite | {4: None}, predicted="negative")
        job.result("unpredicted", finite | {4: None})
        job.result("whole", finite, predicted="positive")
        """
    assert "incomplete" in any_lab.ok("run", toy.write_one_stage(any_lab, body))
    verdicts = any_lab.column("SELECT verdict FROM results ORDER BY name")
    assert verdicts == ["incomplete", "incomplete", None, "supported"]


def test_abstention_has_coverage_0_and_no_accuracy(any_lab):
    body = (
        'job.mask_outcomes("train", scope="layers", masks=[3], labels=[0], predictions=[[-1]], ce=[[np.nan]])'
    )
    any_lab.ok("run", toy.write_one_stage(any_lab, body, data=True))
    expected = {"bits": "110000", "coverage": 0, "accuracy": None, "ce": None, "harmed": None}
    assert any_lab.sql(f"SELECT {', '.join(expected)} FROM mask_outcomes") == [expected]


@pytest.mark.parametrize(
    "body", ['job.split("test")', 'job.policy_outcome("p", "test", labels=[0], predictions=[0])']
)
def test_a_stage_cannot_use_a_sealed_split_that_it_does_not_open(lab, body):
    for _ in range(2):  # repeating the command gives the same refusal
        result = lab.call("run", toy.write_one_stage(lab, body, data=True), "--open")
        assert result.code == 3
        assert 'split "test" of one is sealed, and stage "work" does not open it' in result.err
        assert "Traceback" not in result.err
    assert lab.sql("SELECT status, attempts FROM jobs") == [{"status": "failed", "attempts": 1}]


@pytest.mark.parametrize("options", [["--open"], ["--rehearse", "test=validation"]])
@pytest.mark.parametrize("statement", ['job.split("test")', 'job.policy("late", {})'])
def test_a_later_stage_gets_neither_the_split_nor_a_new_policy(lab, statement, options):
    toy.write_study(lab).write("summary.py", f"def summary(job):\n    {statement}")
    assert lab.call("run", "toy.toml", *options).code == 3
    assert lab.column("SELECT name FROM policies") == ["best"]


def test_python_readers_cannot_fetch_a_sealed_split_either(lab):
    toy.write_study(lab).ok("run", "toy.toml")
    hashes = {row["split"]: row["sha256"] for row in lab.sql("SELECT * FROM splits")}
    with registry.connect(lab.db) as reader:
        assert len(reader.arrays(hashes["train"])["y"]) == 60
        with pytest.raises(registry.SealedError):
            reader.arrays(hashes["test"])
        lab.ok("run", "toy", "--open")
        assert len(reader.arrays(hashes["test"])["y"]) == 60


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ('job.log({"loss": "low"})', 'Metric "loss" must be one number'),
        ('job.log({"loss": np.ones(2)})', 'Metric "loss" must be one number'),
        ('job.log({"loss": 1}, step=2**70)', "fits in 64 bits"),
        ('job.log({"a\\0b": 1})', "NUL"),
        ('job.log({"x" * 201: 1})', "limit of 200"),
        ('job.split("trian")', 'Did you mean "train"'),
        ('job.inputs("work")', "does not list"),
        ('job.policy("p", {"rate": float("nan")})', "plain JSON"),
        ('job.policy("p", {"certificate": {}})', "Only job.certify"),
        ('job.policy("p", 1); job.policy("p", 2)', "already recorded the policy with name p"),
        ('job.result("r", [1, 2])', "dict of values by seed"),
        ('job.result("r", {1: 1}); job.result("r", {1: 2})', "already recorded"),
        ('job.timing("t", [1.0])', "needs timed = true"),
        ('job.mask_outcomes("train", masks=[16], labels=[0], predictions=[[0]])', "does not fit the 4 bits"),
        ('job.mask_outcomes("train", masks=[1, 1], labels=[0], predictions=[[0], [0]])', "already recorded"),
        ('job.mask_outcomes("train", masks=[1], labels=[0, 1], predictions=[[0]])', "shape (1, 2)"),
        ('job.policy_outcome("p", "train", labels=[0], predictions=[0.7])', "whole numbers"),
    ],
)
def test_one_bad_value_is_explained_and_none_of_the_jobs_rows_are_written(lab, statement, expected):
    body = f'for step in range(5000): job.log({{"fine": 1}}, step)\n{statement}'
    result = lab.call("run", toy.write_one_stage(lab, body, data=True))
    assert (result.code, expected in result.err) == (2, True), result.err
    assert lab.sql("SELECT * FROM metrics") == []


@pytest.mark.parametrize("together", [False, True])
def test_divergence_is_final_and_later_stages_see_it(lab, together):
    body = f"""
        for run in {"job" if together else "[job]"}:
            run.log({{"loss": 1}})
            if run.params["seed"] == 2:
                run.diverged("the loss is nan")
                {"continue" if together else "raise AssertionError"}
            run.checkpoint("final", {{"w": np.ones(1)}})
        """
    lab.write("see.py", 'def see(job):\n    job.policy("seen", [run.status for run in job.inputs("work")])')
    later_stage = '[[stage]]\nname = "see"\nrun = "see.py:see"\nneeds = ["work"]'
    name = toy.write_one_stage(
        lab, body, "grid.seed = [1, 2, 3]\n" + "together = 3" * together, more=later_stage
    )
    assert "diverged: the loss is nan" in lab.ok("run", name)
    assert "Jobs: 0 run" in lab.ok("run", name, "--retry")
    assert lab.column("SELECT spec FROM policies") == ['["done","diverged","done"]']
    assert lab.column("SELECT seed FROM checkpoints ORDER BY seed") == [1, 3]
    assert lab.column("SELECT seed FROM metrics ORDER BY seed") == [1, 2, 3]


def test_a_job_gets_the_inputs_that_agree_on_shared_grid_keys(lab):
    lab.write("see.py", 'def see(job):\n    job.policy("seen", [run.params for run in job.inputs("work")])')
    later_stage = (
        '[[stage]]\nname = "see"\nrun = "see.py:see"\nneeds = ["work"]\ngrid = { seed = [2], other = [0] }'
    )
    lab.ok(
        "run",
        toy.write_one_stage(lab, "pass", 'grid = { arm = ["a", "b"], seed = [1, 2] }', more=later_stage),
    )
    assert lab.column("SELECT spec FROM policies") == ['[{"arm":"a","seed":2},{"arm":"b","seed":2}]']


def test_two_stages_that_do_the_same_thing_are_two_jobs(lab):
    duplicate_stage = '[[stage]]\nname = "twin"\nrun = "one.py:work"'
    lab.ok("run", toy.write_one_stage(lab, 'job.log({"a": 1})', more=duplicate_stage))
    assert len(set(lab.column("SELECT job_id FROM metrics"))) == 2


def test_a_pickle_that_holds_a_job_loads_after_the_job_has_ended(lab):
    train = 'import pickle\njob.file("model.pkl", pickle.dumps({"weight": 7, "job": job}))'
    evaluate = """
        import copy, pickle, pytest, sealbook
        model = copy.deepcopy(pickle.loads(job.input("train").file("model.pkl").read_bytes()))
        value = model["weight"] * model["job"].params["scale"]
        with pytest.raises(sealbook.InputError, match="after it had ended"):
            model["job"].log({"late": 1})
    """
    projects.write_project(lab, train, evaluate, train_keys="params = { scale = 2 }").ok(
        "run", "p.toml", "--open"
    )
    assert lab.column("SELECT estimate FROM results") == [14]


@pytest.mark.parametrize("definition", ["def train(job): yield", "async def train(job): pass"])
def test_a_stage_whose_body_does_not_run_is_not_done(lab, definition):
    projects.write_project(lab).write("train.py", definition)
    assert "so its body did not run" in lab.call("run", "p.toml").err
    assert lab.column("SELECT status FROM attempts") == ["failed"]
