"""No route takes a secret into the database, the store, the cache, the terminal, a page or an archive."""

import signal

import pytest

from tests.lab import wait_until
from tests.registry import projects
from tests.registry.redaction.leaks import find_leaks, make_secret

USE_SECRETS = """
import dotenv, credentials, local_settings, yaml
os.environ["RUNTIME_TOKEN"] = os.environ["REVERSED"][::-1]
secrets = [
    os.environ["OPENAI_API_KEY"],
    os.environ["WAREHOUSE"].split(":")[2].split("@")[0],
    os.environ["RUNTIME_TOKEN"],
    *dotenv.dotenv_values(".env").values(),
    *dotenv.dotenv_values(".env.local").values(),
    *dotenv.dotenv_values("deploy/prod.env").values(),
    credentials.KEY,
    local_settings.KEY,
    importlib.import_module("dynamic_" + "settings").KEY,
    yaml.safe_load(open("config.yaml"))["api_key"],
    open("api_key.txt").read(),
    os.environ["UNNAMED"],
]
assert len(set(secrets)) == 12 and all("Pl4" + "nt3d" in secret for secret in secrets)
for secret in secrets:
    print("out", secret)
    print("err", secret, file=sys.stderr)
    subprocess.run(["echo", "child", secret])
    Path(f"cache-{secret}").write_text("x")
    Path(f"cache-{secret}").read_text()
Path("outputs").mkdir(exist_ok=True)
Path("outputs/clean.txt").write_text("clean")
for index, secret in enumerate(secrets):
    Path(f"outputs/{index}.log").write_text(secret)
    Path(f"outputs/{secret}.txt").write_text("in its name")
Path("outputs/model.pt").write_bytes(b"\\0" + secrets[0].encode())
text = " ".join(secrets)
job.file("outputs", "outputs")
job.file("lone.log", "outputs/0.log")
job.file("bytes.txt", text.encode())
job.result("noted", {1: 1.0}, note=text)
job.engine(secrets[0])
(job.workdir / "train.log").write_text(text)
job.snapshot()
ENDING
"""


@pytest.fixture
def lab_with_secrets(lab, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("SEALBOOK_CACHE", str(cache := tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("OPENAI_API_KEY", make_secret("Exported"))
    monkeypatch.setenv("WAREHOUSE", f"postgresql://me:{make_secret('Url')}@db.invalid/lab")
    monkeypatch.setenv("REVERSED", make_secret("Runtime")[::-1])
    monkeypatch.setenv("UNNAMED", "hf_" + make_secret("Format").ljust(34, "7"))
    files = {
        ".env": f"A_KEY={make_secret('Dotenv')}",
        ".env.local": f"SERVICE={make_secret('DotenvLocal')}",
        "deploy/prod.env": f"B_TOKEN={make_secret('DotenvElsewhere')}",
        "credentials.py": f"KEY = '{make_secret('NamedModule')}'",
        "local_settings.py": f"KEY = '{make_secret('IgnoredModule')}'",
        "dynamic_settings.py": f"KEY = '{make_secret('DynamicModule')}'",
        "config.yaml": f"api_key: {make_secret('TrackedConfig')}",
        "api_key.txt": make_secret("KeyFile"),
        ".gitignore": "*_settings.py\ncredentials.py",
    }
    for name, content in files.items():
        lab.write(name, content)
    projects.commit_all(lab)
    lab.cache = cache
    return lab


def collect_leaks(lab, *outputs):
    command_outputs = [
        lab.ok("logs", 1),
        lab.ok("report", "p", "-o", "page.html"),
        lab.ok("export", "-o", "paper.zip", "--with-data"),
    ]
    written_paths = [lab.directory / name for name in (".sealbook", "page.html", "paper.zip")]
    return find_leaks(*outputs, *command_outputs, *written_paths, lab.cache)


@pytest.mark.parametrize(
    ("ending", "status"),
    [("", "done"), ("raise RuntimeError(text)", "failed"), ("job.diverged(text)", "diverged")],
)
def test_a_secret_is_in_no_byte_however_the_job_ends(lab_with_secrets, ending, status):
    lab = projects.write_project(lab_with_secrets, train=USE_SECRETS.replace("ENDING", ending))
    secret = make_secret("Exported")
    run = lab.call("run", "p.toml", "--open", "--amend", f"rotated {secret}")
    assert lab.column("SELECT status FROM attempts ORDER BY attempt_id")[0] == status, run.text
    assert "out [OPENAI_API_KEY from the environment]" in run.text
    assert "outputs is stored without model.pt, which holds a secret" in run.text
    assert "0.log holds a secret (OPENAI_API_KEY from the environment), and is stored" in run.text
    lab.ok("note", "p", f"the key is {secret}")
    assert collect_leaks(lab, run.text) == set()
    assert len(find_leaks(lab.directory / "outputs")) == 12
    if status == "done":
        lab.ok("get", 1, "outputs", "-o", "fetched")
        fetched = {path.name: path.read_text() for path in (lab.directory / "fetched").iterdir()}
        assert fetched.keys() == {"clean.txt", *(f"{index}.log" for index in range(12))}
        assert (fetched["clean.txt"], fetched["0.log"]) == ("clean", "[OPENAI_API_KEY from the environment]")


def test_the_output_of_a_killed_run_is_redacted_by_a_run_that_lacks_its_environment(
    lab_with_secrets, monkeypatch
):
    body = """
        if "OPENAI_API_KEY" in os.environ:
            print("key", os.environ["OPENAI_API_KEY"], flush=True)
            __import__("time").sleep(60)
    """
    lab = projects.write_project(lab_with_secrets, train=body)
    with lab.spawn("run", "p.toml") as run:
        wait_until(lambda: find_leaks(lab.cache))
        run.send_signal(signal.SIGKILL)
    monkeypatch.delenv("OPENAI_API_KEY")
    lab.ok("run", "p.toml")
    assert "key [OPENAI_API_KEY from the environment]" in lab.ok("logs", 1)
    assert collect_leaks(lab) == set()


@pytest.mark.usefixtures("inline_jobs")
@pytest.mark.parametrize(
    ("call", "location"),
    [
        ('job.policy("p", {"key": secret})', "the policy"),
        ('job.trial({"key": secret}, {"loss": 1})', "the trial"),
        ('job.result("r", {1: 1}, {"key": secret})', "the result"),
        ("job.log({secret: 1})", "the metric name"),
        ('job.save("a", {"texts": [secret]})', "a text among the arrays"),
        ("job.save('a', {secret: [1]})", "a text among the arrays"),
        ('job.checkpoint("last", {"w": np.ones(2), "config": {"hub": secret}})', "a text among the arrays"),
        ('job.file("model.pt", b"\\0" + secret.encode())', "the file model.pt"),
        ('job.file(secret, b"x")', "the file"),
        ('np.savez("r.npz", k=np.array([secret])); job.file("r", "r.npz")', "the file r.npz"),
        (
            '(job.workdir / "last.ckpt").write_bytes(b"\\0" + secret.encode()); job.snapshot()',
            "the file last.ckpt",
        ),
    ],
)
def test_what_cannot_be_redacted_is_refused_by_name(lab_with_secrets, call, location):
    lab = projects.write_project(lab_with_secrets, train=f'secret = os.environ["OPENAI_API_KEY"]\n{call}')
    run = lab.call("run", "p.toml")
    assert run.code != 0
    (reason,) = lab.column("SELECT reason FROM attempts")
    assert reason.startswith(location) and "holds a secret (OPENAI_API_KEY from the environment)" in reason
    assert find_leaks(run.text, lab.directory / ".sealbook", lab.cache) == set()


@pytest.mark.usefixtures("inline_jobs")
def test_model_outputs_that_look_like_credentials_are_stored_as_they_are(lab_with_secrets):
    sample = "postgresql://admin:s3cretPass@db and api_key = 'abcd1234efgh5678ijkl' and sk-" + "aB3" * 16
    body = """
        sample = Path("sample.txt").read_text()
        job.file("samples.jsonl", sample.encode())
        job.save("samples", {"text": [sample]})
    """
    lab = projects.write_project(lab_with_secrets, train=body)
    lab.write("sample.txt", sample)
    lab.ok("run", "p.toml")
    lab.ok("get", 1, "samples.jsonl", "-o", "fetched.jsonl")
    assert (lab.directory / "fetched.jsonl").read_text() == sample
