"""A study that would record a secret is refused before anything is written."""

import pytest

from registry.redaction.scanner import ALLOW_VARIABLE
from tests.registry import projects
from tests.registry.redaction.leaks import find_leaks, make_secret

pytestmark = pytest.mark.usefixtures("inline_jobs")
SECRET = make_secret("Draft")


def assert_refused(lab, location, *arguments):
    for command in ("plan", "run"):
        result = lab.call(command, "p.toml", *arguments)
        assert result.code == 3 and result.err.startswith(f"Refused: {location}"), result.text
        assert "holds a secret" in result.err and find_leaks(result.text) == set()
    assert not (lab.directory / ".sealbook").exists()


@pytest.mark.parametrize(
    ("location", "arguments"),
    [
        ("--set train.anything", ["--set", f"train.anything={SECRET}"]),
        ("--set data.url", ["--set", f"data.url=postgresql://me:{make_secret('Unknown')}@db/lab"]),
        ("--set train.hub_token", ["--set", f"train.hub_token={make_secret('Unknown')}"]),
        ("--data", ["--data", f"https://host.invalid/data.csv?sig={make_secret('Unknown')}"]),
        ("--as", ["--as", SECRET]),
    ],
)
def test_a_secret_in_an_option_is_refused(lab, location, arguments):
    lab.write(".env", f"HF_TOKEN={SECRET}")
    assert_refused(projects.write_project(lab), location, *arguments)


@pytest.mark.parametrize(
    ("location", "keys"),
    [
        ("stage.train.params.client.auth", f'params = {{ client = {{ auth = "{SECRET}" }} }}'),
        ("stage.train.grid.api_key", f'grid = {{ api_key = ["{make_secret("Unknown")}"] }}'),
        ("stage.train.params.db_password", 'params = { db_password = "sunshine" }'),
        ("stage.train.args", f'args = ["--api-key", "{make_secret("Unknown")}"]'),
    ],
)
def test_a_secret_in_the_protocol_is_refused(lab, location, keys):
    lab.write(".env", f"HF_TOKEN={SECRET}")
    assert_refused(projects.write_project(lab, train_keys=keys), location)


def test_a_secret_in_stored_source_is_refused_with_its_line(lab):
    lab.write("helper.py", f'import os\n\nAPI_KEY = "{SECRET}"')
    projects.commit_all(projects.write_project(lab, train="import helper"))
    assert_refused(lab, "helper.py, line 3,")


@pytest.mark.parametrize(
    "statement",
    [
        'os.environ["MISTRAL_API_KEY"] = "{}"',
        'os.environ.setdefault("MISTRAL_API_KEY", "{}")',
        'client = os.getenv("MISTRAL_API_KEY") or dict(key="{}")',
        'parser.add_argument("--api-key", default="{}")',
        'KEY = "{}"',
        'api_keys = {{"first": ["{}"]}}',
        'def connect(host, token="{}"): pass',
        f'wandb.login(key="{"0a1b2c3d4e" * 4}")',
    ],
)
def test_a_key_is_detected_in_every_kind_of_python_assignment(lab, statement):
    assert_refused(projects.write_project(lab, train=statement.format(SECRET)), "train.py, line 7,")


def test_hashes_and_names_in_source_are_not_flagged(lab):
    body = f"""
        key = revision = "{"0a1b2c3d4e" * 4}"
        api_key = os.getenv("OPENAI_API_KEY_2024_01_BACKUP", "")
        keys = ["model.layers.10.self_attn.q_proj.weight", "Qwen2ForSequenceClassification"]
        token = dict(tokenizer="Qwen/Qwen2.5-72B-Instruct-2024").get("tokenizer")
    """
    projects.write_project(lab, train=body).ok("run", "p.toml")


@pytest.mark.parametrize(
    ("location", "returned"),
    [
        ('split "test"', '{"train": {"x": ["a"]}, "test": {"x": [url]}}'),
        ("the loader's facts", 'Data({"train": {"x": [1]}, "test": {"x": [2]}}, {"from": url})'),
    ],
)
def test_a_secret_that_the_loader_returns_is_refused(lab, monkeypatch, location, returned):
    monkeypatch.setenv("DATA_TOKEN", SECRET)
    loader = f"""
        import os
        from sealbook import Data
        def load():
            url = os.environ["DATA_TOKEN"]
            return {returned}
    """
    projects.write_project(lab).write("data.py", loader)
    assert_refused(lab, location)


def test_what_a_loader_prints_or_raises_is_redacted(lab, monkeypatch):
    monkeypatch.setenv("DATA_TOKEN", SECRET)
    loader = """
        import os, sys
        def load():
            print("out", key := os.environ["DATA_TOKEN"])
            print("err", key, file=sys.stderr)
            raise OSError(key)
    """
    projects.write_project(lab).write("data.py", loader)
    output = lab.call("run", "p.toml").text
    assert all(f"{start} [DATA_TOKEN from the environment]" in output for start in ("out", "err", "OSError:"))


def test_ordinary_parameters_are_not_flagged(lab):
    lab.write(".env", f"MODEL=gpt-4o-mini-2024\nREVISION={'ab12' * 10}\nDB_PASSWORD=postgres")
    parameters = (
        f'model = "gpt-4o-mini-2024", revision = "{"ab12" * 10}", max_tokens = 512, backend = "postgres", '
        'tokenizer = "Qwen/Qwen2.5-0.5B-Instruct", pad_token = "<|endoftext|>", secret_word = "elephant", '
        'api_key_env = "OPENAI_API_KEY_2024_01", password = ""'
    )
    projects.write_project(lab, train_keys=f"params = {{ {parameters} }}").ok("run", "p.toml")
    lab.ok("note", "p", text := "gpt-4o-mini-2024 is slow on postgres")
    assert lab.column("SELECT text FROM notes") == [text]


@pytest.mark.parametrize(
    ("module", "gitignore"),
    [("credentials", None), ("local_settings", "local_settings.py"), ("package.private.keys", "private/")],
)
def test_a_private_module_is_read_from_disk_and_known_by_its_hash(lab, module, gitignore):
    path = module.replace(".", "/") + ".py"
    lab.write(path, f"API_KEY, SCALE = '{SECRET}', 1")
    lab.write("package/__init__.py", "")
    lab.write("package/private/__init__.py", f"OTHER = '{SECRET}'")
    projects.write_project(lab, train=f"from {module} import SCALE as value")
    if gitignore:
        lab.write(".gitignore", gitignore)
        projects.commit_all(lab)
    lab.ok("run", "p.toml")
    lab.edit(path, ", 1", ", 20")
    lab.ok("run", "p.toml")
    assert projects.list_logged_values(lab) == [20] and projects.get_read_kinds(lab)[path] == "read"
    assert find_leaks(lab.directory / ".sealbook") == set()
    lab.ok("audit")


@pytest.mark.parametrize(("module", "gitignore"), [("api_key_rotation", ""), ("helper", "*")])
def test_a_tracked_module_and_one_in_an_ignored_project_are_stored(lab, module, gitignore):
    lab.write(f"{module}.py", f"NAME = '{make_secret('Harmless')}'")
    projects.write_project(lab, train=f"import {module}").write(".gitignore", gitignore)
    projects.run_git(lab, "init", "-q")
    projects.run_git(lab, "add", "-A")
    lab.ok("run", "p.toml")
    assert find_leaks(lab.store) == {"Harmless"}


def test_a_study_that_is_recorded_with_a_secret_resumes(lab, monkeypatch):
    projects.write_project(lab, train=f'api_key = "{SECRET}"', train_keys='params = { hub_token = "" }')
    with monkeypatch.context() as patch:
        patch.setenv(ALLOW_VARIABLE, "api_key,hub_token")
        lab.ok("run", "p.toml", "--set", f"train.hub_token={SECRET}")
    assert find_leaks(lab.ok("plan", "p"), lab.ok("run", "p", "--open")) == set()
    assert projects.get_audited_standing(lab)[0] == "confirmatory" and projects.count_attempts(lab) == 2


def test_a_private_module_that_is_stored_already_repeats_no_job(lab):
    lab.write("local_settings.py", "SCALE = 1")
    projects.write_project(lab, train="import local_settings").ok("run", "p.toml", "--open")
    lab.write(".gitignore", "local_settings.py")
    projects.commit_all(lab)
    lab.ok("run", "p.toml")
    assert projects.count_attempts(lab) == 2
