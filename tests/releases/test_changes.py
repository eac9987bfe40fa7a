"""After an upgrade, a user's edit or a new study name still makes new jobs."""

import pytest

from tests.releases.fixtures import RELEASES
from tests.releases.resuming import count_remaining_jobs, run_study

pytestmark = pytest.mark.parametrize(
    "origin", ["sqlite", pytest.param("postgres", marks=pytest.mark.extended)]
)


def count_training_jobs(lab, study):
    return len(lab.sql("SELECT 1 FROM jobs WHERE study = :study AND stage = 'train'", study=study))


def test_an_edit_to_the_users_stage_is_still_a_change(release, labs, origin):
    lab = labs.create_copy(release, origin)
    lab.edit("train.py", 'job.engine("numpy")', 'job.engine("edited")')
    remaining = count_remaining_jobs(lab, "frozen.toml")
    assert (remaining["train"], remaining["order"]) == (count_training_jobs(lab, "frozen"), 0)
    refused_run = run_study(lab, "amended", "amended.toml", "--open")
    assert (refused_run.cli_result.code, refused_run.attempts, refused_run.versions_changed) == (3, [], False)
    assert "--amend" in refused_run.normalized_output


def test_a_new_study_name_creates_new_jobs_from_the_installed_source(labs, origin):
    """Release 1's training source differs from the installed one. Equal source would share its jobs."""
    lab, _ = labs.get_read_only(RELEASES[0], origin)
    job_count = count_training_jobs(lab, "layerdrop-digits")
    assert count_remaining_jobs(lab, "layerdrop-digits", "--as", "fresh")["train"] == job_count > 0


def test_a_study_whose_built_in_protocol_was_not_recorded_runs_only_as_stored(labs, origin):
    lab = labs.create_copy(RELEASES[0], origin)
    lab.edit("mine.py", '"final"', '"selected"')
    output = " ".join(lab.ok("plan", "extended.toml", "--open").split())
    assert "edits to its protocol, source and data are ignored" in output and "mine.py" not in output
    assert count_remaining_jobs(lab, "extended.toml")["train"] == 0
    result = lab.call("plan", "extended.toml", "--set", "train.epochs=3")
    assert (result.code, "--as NAME" in result.err) == (2, True)


@pytest.mark.parametrize("release", RELEASES[1:], ids=str)
def test_an_edit_to_the_users_stage_in_an_extended_study_is_still_a_change(release, labs, origin):
    lab = labs.create_copy(release, origin)
    assert "mine.py" not in lab.ok("plan", "extended.toml", "--open")
    lab.edit("mine.py", '"final"', '"selected"')
    assert "mine.py" in lab.ok("plan", "extended.toml", "--open")
