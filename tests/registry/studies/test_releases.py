"""A study keeps using the release that registered it. One tiny stub replaces the built-in studies here."""

import sys

import pytest

from registry.project import boundary
from registry.protocol import toml_files

PROTOCOL = """
name = "tiny"
primary = ["score"]
data = {{ load = "builtin.data:load", held_out = ["test"] }}

[[stage]]
name = "train"
run = "builtin.train:train"
params = {{ rate = {n} }}

[[stage]]
name = "evaluate"
run = "builtin.evaluate:evaluate"
needs = ["train"]
opens = ["test"]
"""
FILES = {
    "__init__.py": "",
    "protocols/tiny.toml": PROTOCOL,
    "number.py": "NUMBER = {n}\nif __name__ == '__main__': print(NUMBER)",
    "data.py": """
        def load(path=None):
            shift = int(open(path).read()) if path else 0
            return {{"train": {{"x": [{n}, shift]}}, "test": {{"x": [-{n}]}}}}
        """,
    "train.py": """
        from builtin.number import NUMBER

        def train(job):
            job.log({{"code": NUMBER, "rate": job.params["rate"]}})
        """,
    "evaluate.py": """
        import os, subprocess, sys
        from builtin.number import NUMBER

        def evaluate(job):
            environment = os.environ | {{"PYTHONPATH": os.environ.get("PYTHONPATH", "") + ":site"}}
            child = subprocess.check_output([sys.executable, "-m", "builtin.number"], env=environment)
            job.result("score", {{1: NUMBER, 2: int(child), 3: -job.split("test")["x"][0]}})
        """,
}
USER_PROTOCOL = 'extends = "tiny"\n[[stage]]\nname = "train"\nparams.rate = 7\n'
WITHOUT_EVALUATE = 'without = ["evaluate"]\n'


@pytest.fixture
def install_release(any_lab, inline_jobs, monkeypatch):
    """A function that installs release `n`, whose protocol, source and data all contain the number `n`."""
    package = any_lab.directory / "site" / "builtin"
    monkeypatch.syspath_prepend(any_lab.directory / "site")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(
        toml_files, "_find_protocol_directories", lambda: {"builtin.protocols": package / "protocols"}
    )
    monkeypatch.setattr(toml_files, "find_built_in_protocols", toml_files.find_built_in_protocols.__wrapped__)
    for module in ("model.source", "protocol.toml_files"):
        monkeypatch.setattr(f"registry.{module}.BUILT_IN_PACKAGES", ("builtin",))

    installation = [*boundary._list_system_directories(), str(package)]
    monkeypatch.setattr(boundary, "_list_system_directories", lambda: installation)

    def unload_modules():
        for name in [name for name in sys.modules if name.partition(".")[0] == "builtin"]:
            del sys.modules[name]
        sys.path_importer_cache.pop(str(package.parent), None)

    def write_release(n, version_string=None):
        for path, content in FILES.items():
            any_lab.write(package / path, content.format(n=n))
        for module in ("model.version", "studies.releases"):
            monkeypatch.setattr(f"registry.{module}.RELEASE", version_string or f"{n}.0.0")
        unload_modules()

    yield write_release
    unload_modules()


def read_metrics(lab, study):
    rows = lab.sql("SELECT name, value FROM metrics WHERE study = :study", study=study)
    return {row["name"]: row["value"] for row in rows}


def test_after_an_upgrade_the_stored_protocol_loader_and_source_run_even_in_a_child_process(
    any_lab, install_release
):
    install_release(1)
    any_lab.ok("run", "tiny")
    install_release(2)
    assert "registered by Sealbook 1.0.0, and resumes" in any_lab.ok("plan", "tiny")
    assert "Jobs: 1 run, 1 already done" in any_lab.ok("run", "tiny", "--open")
    assert any_lab.sql("SELECT version, by_seed, standing FROM results") == [
        {"version": 1, "by_seed": '{"1":1.0,"2":1.0,"3":1.0}', "standing": "confirmatory"}
    ]
    assert "resumes" not in any_lab.ok("run", "tiny", "--as", "fresh")
    assert read_metrics(any_lab, "fresh") == {"code": 2, "rate": 2}


def test_within_a_release_edited_installed_source_is_an_edit(any_lab, install_release):
    install_release(1)
    any_lab.ok("run", "tiny")
    install_release(2, version_string="1.0.0")
    assert "source builtin/number.py changed" in any_lab.ok("run", "tiny")
    assert read_metrics(any_lab, "tiny") == {"code": 2, "rate": 2}


def test_an_amendment_after_two_upgrades_keeps_the_training_and_the_standing(any_lab, install_release):
    install_release(1)
    any_lab.ok("run", "tiny", "--open")
    for n in (2, 3):
        install_release(n)
        output = any_lab.ok("run", "tiny", "--set", f"train.timeout={n}00", "--amend", "more time")
        assert "Jobs: 0 run" in output and "keeps that release's built-in protocol" in output
    assert any_lab.column("SELECT standing FROM results WHERE study = 'tiny'") == ["confirmatory"]


def test_a_line_removed_from_the_users_protocol_goes_back_to_the_earlier_releases_value(
    any_lab, install_release
):
    install_release(1)
    any_lab.ok("run", any_lab.write("mine.toml", USER_PROTOCOL))
    install_release(2)
    assert "Jobs: 0 run" in any_lab.ok("run", "mine.toml")
    any_lab.edit("mine.toml", "params.rate = 7", "")
    assert "rate: 7 -> 1" in any_lab.ok("run", "mine.toml")
    assert read_metrics(any_lab, "mine") == {"code": 1, "rate": 1}


def test_a_stage_that_is_dropped_and_added_again_keeps_its_source_and_its_standing(any_lab, install_release):
    install_release(1)
    any_lab.ok("run", any_lab.write("mine.toml", USER_PROTOCOL), "--open")
    install_release(2)
    any_lab.ok("run", any_lab.write("mine.toml", WITHOUT_EVALUATE + USER_PROTOCOL), "--amend", "drop it")
    assert "Jobs: 0 run" in any_lab.ok(
        "run", any_lab.write("mine.toml", USER_PROTOCOL), "--amend", "restore it"
    )
    assert any_lab.column("SELECT standing FROM results WHERE study = 'mine'") == ["confirmatory"]


def test_a_stage_that_the_study_never_had_comes_from_the_installed_release_and_is_named(
    any_lab, install_release
):
    install_release(1)
    any_lab.ok("run", any_lab.write("mine.toml", WITHOUT_EVALUATE + USER_PROTOCOL))
    install_release(2)
    output = any_lab.ok("run", any_lab.write("mine.toml", USER_PROTOCOL), "--open")
    assert "never used builtin.evaluate:evaluate," in output and "Jobs: 1 run, 1 already done" in output
    assert any_lab.column("SELECT by_seed FROM results") == ['{"1":2.0,"2":2.0,"3":1.0}']


def test_a_lost_file_of_the_stored_source_is_named(any_lab, install_release):
    install_release(1)
    any_lab.ok("run", "tiny")
    install_release(2)
    digest = any_lab.column("SELECT sha256 FROM sources WHERE path = 'builtin/number.py'")[0]
    next(any_lab.store.rglob(digest)).unlink()
    result = any_lab.call("plan", "tiny")
    assert (result.code, "1.0.0, whose builtin/number.py cannot be read" in result.err) == (1, True)


def test_changed_data_is_still_noticed_after_an_upgrade(any_lab, install_release):
    install_release(1)
    any_lab.ok("run", "tiny", "--data", any_lab.write("shift.txt", "5"))
    install_release(2)
    assert "Changed" not in any_lab.ok("plan", "tiny")
    any_lab.write("shift.txt", "6")
    change_lines = [line for line in any_lab.ok("plan", "tiny").splitlines() if line.startswith("Changed")]
    assert (
        change_lines[0] == 'Changed: split "train" changed' and "the loader is as it was" in change_lines[1]
    )


def test_an_edit_to_an_installed_user_package_is_detected_across_releases(any_lab, install_release):
    install_release(1)
    any_lab.write("site/own_package.py", "def work(job):\n    pass\n")
    any_lab.write("mine.toml", USER_PROTOCOL + '[[stage]]\nname = "own"\nrun = "own_package:work"\n')
    any_lab.ok("run", "mine.toml")
    install_release(2)
    any_lab.edit("site/own_package.py", "pass", "job.log({'new': 1})")
    change_lines = [
        line for line in any_lab.ok("plan", "mine.toml").splitlines() if line.startswith("Changed")
    ]
    assert change_lines == ["Changed: source own_package.py changed"]
