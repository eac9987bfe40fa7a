"""Random sequences of commands on two studies with the same examples, compared with a model of the rules."""

import itertools
from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import sealbook
from tests.registry import toy
from tests.registry.inline import SimulatedCrash, run_jobs_inline

STAGES = """
    def choose(job):
        job.policy("choice", job.params)

    def judge(job):
        job.result("claim", {1: len(job.split("test")["y"])})
    """
PROTOCOL = """
    name = "study"
    primary = ["claim"]
    data = { load = "data.py:load", held_out = ["test"] }
    stage = [
        { name = "choose", run = "stages.py:choose", params = { k = 0 }, timeout = 3600 },
        { name = "judge", run = "stages.py:judge", needs = ["choose"], opens = ["test"], timeout = 3600 },
    ]
    """


@dataclass
class Study:
    k: int
    version: int = 1
    openings_at_freeze: int | None = None  # None until frozen
    standing: dict = field(default_factory=dict)  # for each k that it has opened


class Model:
    """Every attempt costs one dollar. A job is a (stage, k), whichever study asks for it."""

    def __init__(self):
        self.studies, self.done, self.openings = {}, set(), 0
        self.guard, self.reserved = 3, 0

    def simulate_run(self, name, k, amend, open_, crash_at):
        study = self.studies.setdefault(name, Study(k))
        if study.k != k:
            if study.standing and not amend:
                return 3
            study.k, study.version, study.openings_at_freeze = k, study.version + 1, None
        self.starts, self.crash_at = 0, crash_at
        if outcome := self.simulate_attempt(("choose", k)):
            return outcome
        if study.openings_at_freeze is None:
            study.openings_at_freeze = self.openings
        if k not in study.standing:
            if not open_:
                return 0
            if self.reserved + (("judge", k) not in self.done) > self.guard:
                return 3
            is_confirmatory = not study.openings_at_freeze and not study.standing
            study.standing[k] = "confirmatory" if is_confirmatory else "exploratory"
            self.openings += 1
        return self.simulate_attempt(("judge", k))

    def simulate_attempt(self, job):
        if job in self.done:
            return 0
        if self.reserved >= self.guard:
            return 3
        self.reserved, self.starts = self.reserved + 1, self.starts + 1
        if self.starts == self.crash_at:
            return "crash"
        self.done.add(job)
        return 0


class RegistryStateMachine(RuleBasedStateMachine):
    def __init__(self, lab):
        super().__init__()
        self.lab, self.model = lab, Model()
        for name, content in {
            "stages.py": STAGES,
            "study.toml": PROTOCOL,
            "data.py": toy.FILES["data.py"],
        }.items():
            lab.write(name, content)
        lab.ok("budget", "set", "cloud", "--cap", self.model.guard, "--hourly", 1)

    @rule(
        name=st.sampled_from("ab"),
        k=st.integers(0, 2),
        amend=st.booleans(),
        open_=st.booleans(),
        crash_at=st.sampled_from([None, None, 1, 2]),
    )
    def register_and_run(self, name, k, amend, open_, crash_at):
        arguments = ["study.toml", "--as", name, "--set", f"choose.k={k}", "--budget", "cloud"]
        arguments += ["--amend", "why"] * amend + ["--open"] * open_
        try:
            with run_jobs_inline(crash_at):
                outcome = self.lab.call("run", *arguments).code
        except SimulatedCrash:
            outcome = "crash"
        assert outcome == self.model.simulate_run(name, k, amend, open_, crash_at)

    @rule(name=st.sampled_from("ab"), open_=st.booleans())
    def resume_study(self, name, open_):
        k = self.model.studies[name].k if name in self.model.studies else 0
        self.register_and_run(name, k, False, open_, None)

    @rule(increment=st.integers(1, 3))
    def raise_guard(self, increment):
        self.model.guard += increment
        self.lab.ok("budget", "set", "cloud", "--cap", self.model.guard)

    @invariant()
    def assert_registry_matches_model(self):
        with sealbook.connect(self.lab.db) as reader:
            self.assert_views_match_model(reader.sql)

    def assert_views_match_model(self, sql):
        model = self.model
        assert sql("SELECT reserved FROM spend") == [{"reserved": model.reserved}]
        assert model.reserved <= model.guard
        assert len(sql("SELECT 1 FROM openings")) == model.openings
        assert len(sql("SELECT 1 FROM attempts WHERE status = 'done'")) == len(model.done)
        for name, study in model.studies.items():
            (row,) = sql("SELECT version, freeze_sha256 FROM studies WHERE study = :s", s=name)
            assert (row["version"], row["freeze_sha256"] is None) == (
                study.version,
                study.openings_at_freeze is None,
            )
            is_visible = study.k in study.standing and ("judge", study.k) in model.done
            expected = [{"standing": study.standing[study.k]}] if is_visible else []
            assert sql("SELECT standing FROM results WHERE study = :s", s=name) == expected

    def teardown(self):
        self.lab.ok("audit")


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("sequence_count", [3, pytest.param(10, marks=pytest.mark.extended)])
def test_the_registry_matches_the_model_for_any_sequence_of_commands(new_lab, tmp_path, sequence_count):
    directories = (tmp_path / str(n) for n in itertools.count())
    machine_settings = settings(max_examples=sequence_count, stateful_step_count=16)
    run_state_machine_as_test(
        lambda: RegistryStateMachine(new_lab(next(directories))), settings=machine_settings
    )
