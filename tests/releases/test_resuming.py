"""An upgrade repeats no training: studies resume from the state that an earlier release stored.

That includes a built-in study, and a protocol that extends it, although the installed source has changed.
"""

import pytest

from tests.registry.inline import run_jobs_inline
from tests.releases.labs import list_origins
from tests.releases.resuming import (
    RESUME_MESSAGE,
    assert_resumed,
    assert_same_claims,
    assert_same_results,
    count_remaining_jobs,
    run_study,
)

TOLERANCES = {
    "own": 1e-9,  # These studies do plain arithmetic in float64.
    "installed": 1e-4,  # The networks are in float32, whose sums round differently on another processor.
}


@pytest.fixture(scope="module", params=list_origins("sqlite", "postgres"))
def opened_lab(request, release, labs):
    """The lab after `run --open` on each study that was opened or frozen, its record, and the runs."""
    lab, (_, recorded) = labs.create_copy(release, request.param), labs.get_read_only(release, request.param)
    studies = {
        name: study for name, study in release.recorded["studies"].items() if study["state"] != "unfinished"
    }
    with run_jobs_inline():
        return (
            lab,
            recorded,
            {name: run_study(lab, name, *study["run"], "--open") for name, study in studies.items()},
        )


def test_an_opened_study_runs_no_job(release, opened_lab):
    _, _, runs = opened_lab
    for name in release.get_run_arguments("opened", "own"):
        assert_resumed(runs[name])
        assert runs[name].attempts == []


@pytest.mark.parametrize("source", TOLERANCES)
def test_a_frozen_study_opens_to_the_results_that_its_release_gave(release, opened_lab, source):
    lab, recorded, runs = opened_lab
    for name in release.get_run_arguments("frozen", source):
        assert_resumed(runs[name])
        assert_same_results(runs[name].results, recorded["opened"][name], TOLERANCES[source])
        if claims := recorded.get("opened_claims", {}).get(name):
            rows = lab.sql("SELECT * FROM claims WHERE study = :study", study=name)
            assert_same_claims(rows, claims, TOLERANCES[source])


def test_run_says_that_it_resumes(opened_lab):
    _, _, runs = opened_lab
    assert [
        name for name, study_run in runs.items() if RESUME_MESSAGE not in study_run.normalized_output
    ] == []


def test_the_ledger_continues_from_the_old_head(opened_lab):
    lab, recorded, _ = opened_lab
    checks = lab.json("audit", "--head", recorded["head"])
    assert all(check["ok"] and check["head"] != recorded["head"] for check in checks)


def test_a_study_resolves_by_name_although_its_project_has_moved(release, opened_lab):
    lab, _, _ = opened_lab
    for name in release.get_run_arguments("opened", "own"):
        assert set(count_remaining_jobs(lab, name, "--open").values()) == {0}


@pytest.mark.extended
def test_stored_built_in_source_gives_the_same_results_in_a_worker_process(release, labs):
    lab, (_, recorded) = labs.create_copy(release), labs.get_read_only(release)
    study_run = run_study(lab, "layerdrop-digits", "layerdrop-digits", "--open")
    assert_resumed(study_run)
    assert_same_results(study_run.results, recorded["opened"]["layerdrop-digits"], TOLERANCES["installed"])


def test_from_an_archive_each_frozen_study_has_no_development_job_to_do(release, labs):
    lab, _ = labs.get_read_only(release, "archive")
    for name, arguments in (
        release.get_run_arguments("frozen", "own") | release.get_run_arguments("frozen", "installed")
    ).items():
        assert {row["to_do"] for row in lab.json("plan", *arguments) if not row["held_out"]} <= {0}, name


def test_from_an_archive_without_data_the_stored_built_in_loader_restores_the_splits(release, labs, tmp_path):
    original, _ = labs.get_read_only(release)
    original.ok("export", "-o", tmp_path / "without-data.zip")
    lab = labs.create_empty("sqlite")
    release.unpack("project", lab.directory)
    lab.ok("import", tmp_path / "without-data.zip")
    with run_jobs_inline():
        study_run = run_study(lab, "extended", "extended.toml", "--open")
    assert_resumed(study_run)
    assert "Restored the splits" in study_run.normalized_output


@pytest.mark.parametrize("origin", list_origins("sqlite", "postgres"))
def test_a_killed_job_runs_again_and_a_failed_one_does_not(release, labs, origin):
    lab = labs.create_copy(release, origin)
    for name, arguments in release.get_run_arguments("unfinished", "own").items():
        with run_jobs_inline():
            study_run = run_study(lab, name, *arguments)
        assert (study_run.cli_result.code, study_run.versions_changed) == (1, False), (
            study_run.cli_result.text
        )
        assert [(attempt["stage"], attempt["status"]) for attempt in study_run.attempts] == [
            ("killed", "done")
        ]
        query = "SELECT status FROM attempts WHERE study = :study AND stage = 'killed' ORDER BY attempt_id"
        assert lab.column(query, study=name) == ["lost", "done"]
