"""Random edits, runs, crashes, reveals, rehearsals and openings of two studies, against a small model."""

import itertools
import os
from dataclasses import dataclass, field
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from registry.model.study_state import TRANSITIONS
from registry.studies import transitions, versions
from tests.lab import Lab
from tests.registry import projects
from tests.registry.inline import SimulatedCrash, run_jobs_inline

EVALUATE = """
value = int(Path("cut.txt").read_text())
job.split("test")
assert os.environ["FAULT"] != "assert"
if os.environ["FAULT"] == "crash":
    raise OSError("a rate limit")
"""


@dataclass
class Evaluation:
    """A held-out job. Both studies share it."""

    threshold: int | None = None  # the value read from cut.txt; None until the job finishes
    attempts: int = 0
    has_hidden_output: bool = False
    has_look: bool = False


@dataclass
class Study:
    state: str = "developing"
    job: tuple | None = None
    frozen_threshold: int | None = None
    openings_at_freeze: int = 0
    # Maps each opened job to the thresholds that it may read and still be confirmatory.
    opened_jobs: dict = field(default_factory=dict)

    def apply_action(self, action, state):
        assert state in TRANSITIONS[self.state][action]
        self.state = state


class Model:
    def __init__(self):
        self.files = {"rate.txt": 0, "cut.txt": 0}
        self.studies, self.jobs, self.thresholds_at_openings = {}, {}, []

    def get_required_job(self):
        rate, threshold = self.files["rate.txt"], self.files["cut.txt"]
        first = self.jobs.setdefault((rate,), Evaluation())
        return (rate,) if first.threshold in (None, threshold) else (rate, threshold)

    def simulate_run(self, name, goal, amend, failure_mode):
        """Apply `sealbook run` to the model. Return the expected exit code, or "lost" for a lost attempt."""
        study, job, threshold = (
            self.studies.setdefault(name, Study()),
            self.get_required_job(),
            self.files["cut.txt"],
        )
        if job != study.job:
            if study.opened_jobs and not amend:
                return 3
            study.apply_action(
                "amend" if amend else "change", "amended" if study.opened_jobs else "developing"
            )
            study.job, study.frozen_threshold, study.openings_at_freeze = (
                job,
                threshold,
                len(self.thresholds_at_openings),
            )
            study.apply_action(
                "freeze",
                "opened" if job in study.opened_jobs else "refrozen" if study.opened_jobs else "frozen",
            )
        if goal == "rehearse":
            return 3 if job in study.opened_jobs else 0
        if job not in study.opened_jobs:
            if goal != "open":
                return 0
            self.simulate_opening(study, threshold)
        return self.simulate_evaluation(self.jobs.setdefault(job, Evaluation()), threshold, failure_mode)

    def simulate_opening(self, study, threshold):
        self.thresholds_at_openings.append(threshold)
        allowed_thresholds = {study.frozen_threshold} | (
            {threshold} if set(self.thresholds_at_openings) == {threshold} else set()
        )
        study.opened_jobs[study.job] = set() if study.openings_at_freeze else allowed_thresholds
        study.apply_action("open", "opened")

    def simulate_evaluation(self, job, threshold, failure_mode):
        if job.threshold is not None:
            return 0
        job.attempts += 1
        job.has_hidden_output |= failure_mode in ("crash", "assert")
        job.has_look |= failure_mode == "assert"
        job.threshold = threshold if failure_mode == "none" else None
        return {"none": 0, "lost": "lost"}.get(failure_mode, 1)

    def list_expected_results(self, study):
        job = self.jobs.get(study.job)
        if study.job not in study.opened_jobs or job.threshold is None:
            return []
        is_confirmatory = job.threshold in study.opened_jobs[study.job] and not job.has_look
        return [(job.threshold, "confirmatory" if is_confirmatory else "exploratory", job.attempts > 1)]


class StandingStateMachine(RuleBasedStateMachine):
    def __init__(self, lab, observed_states):
        super().__init__()
        self.lab, self.model, self.observed_states = lab, Model(), observed_states
        projects.write_project(lab, 'Path("rate.txt").read_text()', EVALUATE)
        for file, value in self.model.files.items():
            lab.write(file, str(value))

    @rule(file=st.sampled_from(["cut.txt", "cut.txt", "rate.txt", "README.md"]), value=st.integers(0, 2))
    def edit_file(self, file, value):
        self.model.files[file] = value
        self.lab.write(file, str(value))

    @rule(
        name=st.sampled_from("ab"),
        goal=st.sampled_from(["freeze", "rehearse", "open", "open"]),
        amend=st.booleans(),
        failure_mode=st.sampled_from(["none", "none", "crash", "assert", "lost"]),
    )
    def run_study(self, name, goal, amend, failure_mode):
        failure_mode = "none" if goal == "rehearse" else failure_mode
        arguments = {"freeze": [], "rehearse": ["--rehearse", "test=validation"], "open": ["--open"]}[goal]
        try:
            with (
                run_jobs_inline(crash_in="evaluate" if failure_mode == "lost" else None),
                mock.patch.dict(os.environ, FAULT=failure_mode),
            ):
                outcome = self.lab.call(
                    "run", "p.toml", "--as", name, "--retry", *arguments, *["--amend", "why"] * amend
                ).code
        except SimulatedCrash:
            outcome = "lost"
        assert outcome == self.model.simulate_run(name, goal, amend, failure_mode)

    @precondition(lambda self: self.model.studies)
    @rule(name=st.sampled_from("ab"), failure_mode=st.sampled_from(["none", "none", "crash"]))
    def retry_study(self, name, failure_mode):
        self.run_study(name, "open", False, failure_mode)

    @precondition(lambda self: any(job.has_hidden_output for job in self.model.jobs.values()))
    @rule(name=st.sampled_from("ab"))
    def reveal_output(self, name):
        study = self.model.studies.get(name)
        if study and study.job in study.opened_jobs:
            query = "SELECT job_id FROM jobs WHERE study = :s AND held_out = 1"
            self.lab.ok("logs", *self.lab.column(query, s=name), "--reveal")
            job = self.model.jobs[study.job]
            job.has_look |= job.has_hidden_output and job.threshold is None

    @invariant()
    def assert_registry_matches_model(self):
        for name, study in self.model.studies.items():
            rows = self.lab.sql(
                "SELECT * FROM results WHERE study = :s AND standing <> 'development'", s=name
            )
            actual_results = [
                (row["estimate"], row["standing"], "one attempt" in (row["remarks"] or "")) for row in rows
            ]
            assert actual_results == self.model.list_expected_results(study)
            with self.lab.open_registry() as registry, registry.db.read() as connection:
                assert (
                    transitions.get_study_state(connection, versions.load_current_version(connection, name))
                    == study.state
                )
            self.observed_states.update([study.state, *(row["standing"] for row in rows)])

    def teardown(self):
        if self.model.studies:
            self.lab.ok("audit")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_standing_matches_the_model_for_any_sequence_of_actions(tmp_path):
    directories, observed_states = (tmp_path / str(n) for n in itertools.count()), set()
    machine_settings = settings(
        max_examples=int(os.environ.get("SEALBOOK_LIVES", "15")), stateful_step_count=14
    )
    run_state_machine_as_test(
        lambda: StandingStateMachine(Lab(next(directories)), observed_states), settings=machine_settings
    )
    assert observed_states >= {"frozen", "opened", "confirmatory", "exploratory"}
