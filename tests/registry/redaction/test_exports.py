"""A secret that a registry holds already stops `export`, `report` and `mirror`."""

from unittest import mock

import pytest

from registry.redaction.scanner import ALLOW_VARIABLE
from tests.registry import projects
from tests.registry.redaction.leaks import find_leaks, make_secret

pytestmark = pytest.mark.usefixtures("inline_jobs")
SECRET = make_secret("Recorded") + "&<>"
COMMANDS = {
    "export": ["export", "-o", "out.zip"],
    "report": ["report", "p", "-o", "out.html"],
    "mirror": ["mirror", "p", "--to", "wandb"],
}


def list_outputs(lab):
    return [path.name for path in lab.directory.iterdir() if path.name.startswith(("out.", ".partial"))]


@pytest.mark.backend_specific
@pytest.mark.parametrize("command", COMMANDS)
def test_a_secret_in_a_row_is_located_and_nothing_is_exported(any_lab, command, monkeypatch):
    lab = projects.write_project(any_lab, train_keys=f'params = {{ account = "{SECRET}" }}')
    lab.ok("run", "p.toml", "--open")
    lab.write(".env", f"HF_TOKEN={SECRET}")
    with mock.patch("registry.export.mirror.mirror_to_wandb", return_value=[]) as send:
        result = lab.call(*COMMANDS[command])
        assert result.code == 3 and "job.params of event 2 (p v1): HF_TOKEN from .env" in result.err
        assert f"{ALLOW_VARIABLE}=HF_TOKEN" in result.err and find_leaks(result.text) == set()
        assert list_outputs(lab) == [] and not send.called

        monkeypatch.setenv(ALLOW_VARIABLE, "HF_TOKEN")
        lab.ok(*COMMANDS[command])
        assert list_outputs(lab) or send.called


def test_a_secret_of_another_study_does_not_stop_a_page(lab):
    projects.write_project(lab, train_keys='params = { account = "" }').ok("run", "p.toml")
    lab.ok("run", "p.toml", "--as", "other", "--set", f"train.account={SECRET}")
    lab.write(".env", f"HF_TOKEN={SECRET}")
    lab.ok(*COMMANDS["report"])
    assert find_leaks(lab.directory / "out.html") == set()


@pytest.mark.parametrize(
    ("call", "name"),
    [('job.file("train.log", text.encode())', " (train.log)"), ('job.save("a", {"t": [text]})', "")],
)
def test_a_secret_in_a_stored_file_stops_the_export(lab, call, name):
    lab.write("text", SECRET)
    projects.write_project(lab, train=f'text = open("text").read()\n{call}').ok("run", "p.toml")
    lab.write(".env", f"HF_TOKEN={SECRET}")
    result = lab.call(*COMMANDS["export"])
    assert result.code == 3 and f"{name}: HF_TOKEN from .env" in result.err and list_outputs(lab) == []


def test_a_stored_credentials_module_stops_the_export_after_its_key_was_rotated(lab):
    lab.write("credentials.py", f'KEY = "{SECRET}"')
    projects.write_project(lab, train="import credentials")
    with (
        mock.patch("registry.source.capture.find_private_files", return_value=set()),
        mock.patch.dict("os.environ", {ALLOW_VARIABLE: "KEY"}),
    ):
        lab.ok("run", "p.toml")
    lab.write("credentials.py", 'KEY = ""')
    assert "(credentials.py): KEY from credentials.py" in lab.call(*COMMANDS["export"]).err
