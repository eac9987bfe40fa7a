"""User errors that would otherwise waste the opening of a held-out split, or overstate a result."""

import shutil

import pytest

from tests.lab import Lab
from tests.registry import toy

pytestmark = pytest.mark.usefixtures("inline_jobs")


def make_lab_without_environment(directory):
    """Return a `Lab` with no environment variables, so that its commands search for their registry."""
    lab = Lab(directory)
    lab.env = {}
    return lab


def test_running_from_another_directory_does_not_create_a_second_registry(tmp_path):
    study, parent_lab = (
        toy.write_study(make_lab_without_environment(tmp_path / "study")),
        make_lab_without_environment(tmp_path),
    )
    assert f"Created a registry at {study.db}" in study.ok("run", "toy.toml", "--open")
    result = parent_lab.call("run", "study/toy.toml", "--open")
    assert (result.code, study.db in result.err) == (2, True)
    assert not (tmp_path / ".sealbook").exists()
    assert "Jobs: 0 run" in parent_lab.ok("--db", study.db, "run", "study/toy.toml")


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_a_moved_or_copied_project_runs_the_files_at_its_new_location(tmp_path, relocate):
    toy.write_study(make_lab_without_environment(tmp_path / "old")).ok("run", "toy.toml")
    new = make_lab_without_environment(relocate(tmp_path / "old", tmp_path / "new"))
    new.edit("summary.py", "a fraction", "edited")
    assert "source summary.py changed" in new.ok("run", "toy", "--open")


def test_a_mistyped_data_path_does_not_open_the_old_data(lab):
    toy.write_study(lab).edit(
        "data.py", "def load(draw=0):", "def load(path):\n    draw = int(open(path).read())"
    )
    lab.edit("toy.toml", "[data]", '[data]\nargs.path = "v1.txt"')
    lab.write("v1.txt", "1")
    lab.ok("run", "toy.toml")
    lab.edit("toy.toml", "v1.txt", "v-2.txt")
    assert lab.call("run", "toy.toml", "--open").code == 2
    assert lab.sql("SELECT * FROM openings") == []


def test_a_rehearsal_shows_that_a_primary_result_is_never_recorded(lab):
    toy.write_study(lab).edit("summary.py", '"gain"', '"gian"')
    assert "never recorded" not in lab.ok("run", "toy.toml")
    output = lab.ok("run", "toy", "--rehearse", "test=validation")
    assert 'was never recorded, and stays listed as never reported. Did you mean "gian"?' in output


def test_a_returned_value_is_not_dropped_silently(lab):
    assert (
        "returned a value, which is not kept" in lab.call("run", toy.write_one_stage(lab, "return 0.9")).text
    )


def test_grid_results_with_one_name_are_labelled_by_their_parameters(lab):
    name = toy.write_one_stage(lab, 'job.result("r", {1: 1})', 'grid.arm = ["a", "b"]\nparams.epochs = 3')
    output = lab.ok("run", name)
    assert ("r arm=a" in output, "r arm=b" in output, "epochs" in output) == (True, True, False)
    assert lab.column("SELECT arm FROM results ORDER BY arm") == ["a", "b"]


def test_the_page_of_an_amended_study_does_not_call_it_sealed(lab):
    toy.write_study(lab).ok("run", "toy.toml", "--open")
    toy.add_follow_up(lab)
    lab.ok("run", "toy", "--amend", "a reviewer asked")
    lab.ok("report", "toy", "-o", "toy.html")
    assert "Still sealed" not in (lab.directory / "toy.html").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [('question = "?"', '"name" is missing'), ('extends = "layerdrop-digit"', 'mean "layerdrop-digits"')],
)
@pytest.mark.parametrize("command", ["plan", "results"])
def test_a_faulty_protocol_is_explained_by_any_command_that_takes_its_path(lab, command, text, message):
    with lab.open_registry():
        result = lab.call(command, lab.write("faulty.toml", text))
    assert (result.code, message in result.err) == (2, True), result.err
