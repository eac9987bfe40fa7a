import subprocess

from registry.source import capture, importer
from tests.registry import toy


def capture_reference(lab, reference):
    return capture.capture_source(str(lab.directory / reference), lab.directory, "a test")


def test_source_is_the_module_and_its_first_party_imports(lab):
    lab.write(
        "stages/fit.py",
        "import json, numpy, registry\nfrom lab.models import net\ndef fit(job):\n    import late",
    )
    lab.write("stages/late.py", "import importlib\nimportlib.import_module('named')")
    lab.write("lab/models/net.py", "from . import layers\nfrom ..shared import thing")
    for name in (
        "lab/__init__.py",
        "lab/models/layers.py",
        "lab/shared.py",
        "named.py",
        "unused.py",
        "json.py",
    ):
        lab.write(name, "thing = 1")
    captured_source = capture_reference(lab, "stages/fit.py:fit")
    modules = ["fit", "lab/__init__", "lab/models/layers", "lab/models/net", "lab/shared", "late", "named"]
    assert list(captured_source.hashes) == [f"{module}.py" for module in modules]
    with importer.import_function(captured_source) as fit:
        assert fit(None) is None


def test_the_api_is_no_part_of_a_built_in_stages_source(tmp_path):
    captured_source = capture.capture_source("runners.depth.data:digits", tmp_path, "a test")
    assert {path.partition("/")[0] for path in captured_source.files} == {"runners"}


def test_a_user_module_may_be_named_sealbook(lab):
    lab.write("sealbook.py", "ANSWER = 1")
    lab.write("stage.py", "import sealbook\ndef f():\n    return sealbook.ANSWER")
    with importer.import_function(capture_reference(lab, "stage.py:f")) as f:
        assert f() == 1


def test_a_stage_in_a_file_called_sealbook_can_import_the_api(lab):
    lab.write("sealbook.py", "from sealbook import paired\ndef f():\n    return paired({1: 3}, {1: 2})")
    with importer.import_function(capture_reference(lab, "sealbook.py:f")) as f:
        assert f() == {1: 1}


def test_the_captured_source_runs_after_its_files_are_edited_or_deleted(lab):
    lab.write("helper.py", "ANSWER = 1")
    lab.write("select.py", "def f():\n    import helper\n    return helper.ANSWER, __file__")
    first = capture_reference(lab, "select.py:f")
    lab.write("helper.py", "ANSWER = 2")
    second = capture_reference(lab, "select.py:f")
    (lab.directory / "helper.py").unlink()
    for captured_source, answer in ((first, 1), (second, 2)):
        with importer.import_function(captured_source) as f:
            assert f() == (answer, str(lab.directory / "select.py"))
    assert first.sha256 != second.sha256


def test_an_uncaptured_module_is_imported_from_its_directory_and_then_unloaded(lab):
    lab.write("models/__init__.py", "")
    lab.write("stage.py", "import models\ndef f():\n    return __import__('models.' + 'small').small.WIDTH")
    for width in (1, 22):
        lab.write("models/small.py", f"WIDTH = {width}")
        with importer.import_function(capture_reference(lab, "stage.py:f")) as f:
            assert f() == width


def test_the_source_of_an_installed_stage_is_its_package_and_not_the_registry():
    captured_source = capture.capture_source("runners.layerdrop.training:train", None, "a test")
    assert "runners/depth/model.py" in captured_source.files
    assert all(path.startswith("runners/") for path in captured_source.files)


def test_the_git_commit_and_a_dirty_tree_are_recorded(lab, inline_jobs):
    def run_git(*args):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *args], cwd=lab.directory, text=True).strip()

    toy.write_study(lab)
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "A study"]):
        run_git(*command)
    lab.ok("run", "toy.toml")
    lab.edit("choose.py", "max(", "min(")
    lab.ok("run", "toy.toml")
    expected = [{"git_commit": run_git("rev-parse", "HEAD"), "git_dirty": dirty} for dirty in (0, 1)]
    assert lab.sql("SELECT git_commit, git_dirty FROM studies ORDER BY version") == expected
