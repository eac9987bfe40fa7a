"""The example in which an existing PyTorch script, which trains on a directory of images, becomes a study."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "image_folder"


@pytest.fixture
def example_directory(tmp_path):
    ignore_outputs = shutil.ignore_patterns("images", "runs", ".sealbook")
    return shutil.copytree(EXAMPLE, tmp_path, ignore=ignore_outputs, dirs_exist_ok=True)


def test_the_adoption_adds_or_changes_at_most_ten_lines(example_directory):
    subprocess.run(["git", "apply", "--reverse", "adoption.diff"], cwd=example_directory, check=True)
    before, after = ((directory / "train.py").read_text() for directory in (example_directory, EXAMPLE))
    assert "sealbook" not in before
    compile(before, "train.py", "exec")
    signs = [line[0] for line in (example_directory / "adoption.diff").read_text().splitlines()[2:]]
    assert signs.count("-") <= signs.count("+") <= 10
    assert len(after.splitlines()) - len(before.splitlines()) == signs.count("+") - signs.count("-")


@pytest.mark.slow
def test_the_study_ends_in_a_confirmatory_claim_and_a_clean_audit(example_directory, lab):
    runpy.run_path(str(example_directory / "make_images.py"))
    result = lab.call("run", "study.py", "--open")
    assert result.code == 0, result.text
    assert "Warning" not in result.text
    lab.ok("audit")
    assert lab.sql("SELECT name, standing, reasons, remarks FROM claims") == [
        {"name": "cnn_wins", "standing": "confirmatory", "reasons": None, "remarks": None}
    ]
    assert lab.column("SELECT estimate FROM claims") != [None]
    assert lab.column("SELECT path FROM reads WHERE path LIKE '%.png'") == []


@pytest.mark.slow
def test_the_script_still_runs_standalone(example_directory):
    runpy.run_path(str(example_directory / "make_images.py"))
    for flags, split in ((["--epochs=1"], "validation"), (["--test"], "test")):
        output = subprocess.check_output(
            [sys.executable, "train.py", *flags], cwd=example_directory, text=True
        )
        assert output.startswith(f"{split} accuracy ")
    assert not (example_directory / ".sealbook").exists()
