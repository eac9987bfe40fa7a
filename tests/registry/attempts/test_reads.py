"""What jobs read is recorded, and makes them stale when it changes, and at no other time."""

import hashlib
import os
import py_compile
import shutil
import zipfile

import pytest

from registry import limits
from tests.lab import Lab
from tests.registry import projects
from tests.registry.projects import count_attempts, get_audited_standing, get_read_kinds, list_logged_values

pytestmark = pytest.mark.usefixtures("inline_jobs")

READ_CONFIG = 'value = json.loads(Path("conf/train.json").read_text())["lr"]'
NO_CAVEATS = ("confirmatory", None, None)


def write_config_project(lab, **options):
    lab.write("conf/train.json", '{"lr": 1}\n')
    return projects.write_project(lab, READ_CONFIG, **options)


def test_an_edited_config_reruns_its_job_and_reverting_it_reuses_the_old_job(any_lab):
    lab = write_config_project(any_lab)
    lab.ok("run", "p.toml")
    digest = hashlib.sha256(b'{"lr": 1}\n').hexdigest()
    assert lab.sql("SELECT path, sha256 FROM reads") == [{"path": "conf/train.json", "sha256": digest}]
    for lr, attempt_count in ((2, 2), (3, 3), (1, 3), (2, 3)):
        lab.write("conf/train.json", f'{{"lr": {lr}}}\n')
        assert "file conf/train.json changed" in lab.ok("plan", "p")
        assert "file conf/train.json changed" in lab.ok("run", "p")
        assert (list_logged_values(lab), count_attempts(lab)) == ([lr], attempt_count)
    assert "changed" not in lab.ok("run", "p")
    lab.ok("run", "p", "--open")
    assert get_audited_standing(lab) == NO_CAVEATS


def test_after_the_opening_an_edited_config_needs_an_amendment(lab):
    write_config_project(lab).ok("run", "p.toml", "--open")
    lab.write("conf/train.json", '{"lr": 2}')
    result = lab.call("run", "p", "--open")
    assert (result.code, "file conf/train.json changed" in result.err) == (3, True)
    lab.ok("run", "p", "--open", "--amend", "a better rate")
    assert (get_audited_standing(lab)[0], get_audited_standing(lab, "p@1")) == ("exploratory", NO_CAVEATS)


def test_only_the_jobs_that_read_a_file_are_repeated(lab):
    for arm in "ab":
        lab.write(f"{arm}.txt", "1")
    body = 'value = int(Path(job.params["arm"] + ".txt").read_text())'
    projects.write_project(lab, body, train_keys='grid.arm = ["a", "b"]').ok("run", "p.toml")
    lab.write("b.txt", "2")
    lab.ok("run", "p")
    assert (list_logged_values(lab), count_attempts(lab)) == ([1, 2], 3)


def test_a_removed_file_makes_its_reader_stale(lab):
    lab.write("override.txt", "5")
    body = 'if os.path.exists("override.txt"): value = int(Path("override.txt").read_text())'
    projects.write_project(lab, body).ok("run", "p.toml")
    (lab.directory / "override.txt").unlink()
    lab.ok("run", "p")
    assert list_logged_values(lab) == [0]


@pytest.mark.parametrize(
    ("file", "body"),
    [
        ("src/mylab/__init__.py", "import mylab\nvalue = mylab.VALUE"),
        ("models/small.py", 'value = importlib.import_module("models." + "small").VALUE'),
        ("../common/shared.py", 'sys.path.insert(0, "../common")\nimport shared\nvalue = shared.VALUE'),
        ("tools/child.py", 'value = int(subprocess.check_output([sys.executable, "tools/child.py"]))'),
        (
            "src/mylab/__init__.py",
            'value = int(subprocess.check_output([sys.executable, "-c", "import mylab"], '
            'env=os.environ | {"PYTHONPATH": os.environ["PYTHONPATH"] + ":src"}))',
        ),
    ],
    ids=["a src package", "a dynamic import", "an edited sys.path", "a child's script", "a child's import"],
)
def test_code_that_is_not_captured_is_tracked_and_kept(tmp_path, monkeypatch, file, body):
    lab = projects.write_project(Lab(tmp_path / "project"), body)
    monkeypatch.syspath_prepend(lab.directory / "src")
    path = lab.write(file, "print(VALUE := 1)\n")
    py_compile.compile(path)
    lab.ok("run", "p.toml")
    assert lab.ok("source", lab.column("SELECT sha256 FROM reads")[0]) == "print(VALUE := 1)\n"

    # With the same size and second, Python itself would run the old compiled file.
    before = path.stat()
    lab.write(file, "print(VALUE := 2)\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert f"file {file} changed" in lab.ok("run", "p")
    assert (list_logged_values(lab), get_read_kinds(lab)) == ([2], {file: "read"})


def test_declared_files_are_tracked_without_being_read_and_a_new_match_counts(lab):
    lab.write("tables/a.parquet", "1")
    projects.write_project(lab, train_keys='files = ["tables/*.parquet", "nothing/*"]')
    assert '"nothing/*" in the files of stage "train" matches no file' in lab.ok("run", "p.toml")
    assert get_read_kinds(lab) == {"tables/a.parquet": "declared"}
    for name in ("a", "b"):
        lab.write(f"tables/{name}.parquet", "2")
        assert f"file tables/{name}.parquet changed" in lab.ok("run", "p")
    assert count_attempts(lab) == 3


@pytest.mark.parametrize("pattern", ["conf", "conf/*", "*.json", "**/train.json", "./conf/train.json"])
def test_an_ignored_file_makes_no_job_stale(lab, pattern):
    write_config_project(lab, train_keys=f'ignore = ["{pattern}"]').ok("run", "p.toml")
    lab.write("conf/train.json", '{"lr": 2}')
    lab.ok("run", "p")
    assert (count_attempts(lab), get_read_kinds(lab)) == (1, {})


def test_a_study_is_not_frozen_or_opened_if_a_file_changed_while_it_ran(lab, monkeypatch):
    from registry.execution.worker import finalize

    def record_then_edit(*args):
        states = original(*args)
        lab.write("conf/train.json", '{"lr": 2}')
        return states

    original = finalize.finalize_order
    monkeypatch.setattr(finalize, "finalize_order", record_then_edit)
    result = write_config_project(lab).call("run", "p.toml", "--open")
    assert (result.code, "while it ran, file conf/train.json changed" in result.err) == (3, True)
    assert lab.column("SELECT frozen_at FROM studies") == [None]
    lab.ok("run", "p", "--open")
    assert (list_logged_values(lab), get_audited_standing(lab)) == ([2], NO_CAVEATS)


def convert_to_crlf(lab):
    for path in (*lab.directory.glob("*.py"), lab.directory / "p.toml", lab.directory / "conf/train.json"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))


HARMLESS_CHANGES = {
    "a README": lambda lab: lab.write("README.md", "Better now"),
    "an unrelated script": lambda lab: lab.write("plot.py", "print(1)"),
    "the log": lambda lab: lab.write("train.log", "trimmed"),
    "no log": lambda lab: (lab.directory / "train.log").unlink(),
    "no cache": lambda lab: (lab.directory / "cache.npy").unlink(),
    "a touch": lambda lab: [os.utime(path, (1, 1)) for path in lab.directory.glob("**/*.*")],
    "a key": lambda lab: lab.write(".env", "KEY=another-secret-value\nMORE=1"),
    "line ends": convert_to_crlf,
    "git init": projects.commit_all,
}
ROUTINE_FILE_ACCESS = f"""
{READ_CONFIG}
Path(".env").read_text()
with open("train.log", "a") as log:
    log.write("a line")
if not os.path.exists("cache.npy"):
    np.save("cache.npy", np.ones(3))
np.load("cache.npy")
shared = Path("results.json")
shared.write_text(json.dumps([*json.loads(shared.read_text()), job.params]))
"""


@pytest.mark.parametrize("is_opened", [False, True])
@pytest.mark.parametrize("action", HARMLESS_CHANGES)
def test_a_harmless_change_reruns_no_job_and_keeps_the_standing(lab, action, is_opened):
    write_config_project(lab).write(".env", "KEY=a-secret-value")
    lab.write("results.json", "[]")
    projects.write_project(
        lab, ROUTINE_FILE_ACCESS, projects.READ_TEST + ROUTINE_FILE_ACCESS, train_keys="grid.seed = [1, 2]"
    )
    lab.ok("run", "p.toml", *["--open"] * is_opened)
    HARMLESS_CHANGES[action](lab)
    lab.ok("run", "p", "--open")
    assert (count_attempts(lab), get_audited_standing(lab), lab.column("SELECT study FROM studies")) == (
        3,
        NO_CAVEATS,
        ["p"],
    )


@pytest.mark.parametrize("is_opened", [False, True])
def test_a_moved_project_reruns_nothing_until_it_is_edited(tmp_path, is_opened):
    old = write_config_project(Lab(tmp_path / "old"), evaluate=projects.READ_TEST + READ_CONFIG)
    old.ok("run", "p.toml", *["--open"] * is_opened)
    lab = Lab(shutil.move(old.directory, tmp_path / "new"))
    lab.ok("run", "p", "--open")
    assert (count_attempts(lab), get_audited_standing(lab)) == (2, NO_CAVEATS)
    lab.write("conf/train.json", '{"lr": 2}')
    assert "file conf/train.json changed" in lab.ok("plan", "p")


def test_a_file_that_compiled_code_wrote_during_a_job_makes_no_job_stale(lab):
    body = """
        from safetensors.numpy import save_file
        save_file({"w": np.full(2, job.params["seed"])}, "best.safetensors")
        Path("best.safetensors").read_bytes()
        """
    projects.write_project(
        lab, body, 'job.split("test"), Path("best.safetensors").read_bytes()', train_keys="grid.seed = [1, 2]"
    )
    lab.ok("run", "p.toml", "--open")
    lab.ok("run", "p")
    assert (count_attempts(lab), get_audited_standing(lab), get_read_kinds(lab, "evaluate")) == (
        3,
        NO_CAVEATS,
        {"best.safetensors": "written"},
    )


def test_a_job_that_reads_anothers_cache_inherits_its_reads_and_is_warned_when_it_is_out_of_date(lab):
    body = f"""
        if not os.path.exists("cache.txt"):
            {READ_CONFIG}
            Path("cache.txt").write_text(str(value))
        value = int(Path("cache.txt").read_text())
        """
    projects.write_project(write_config_project(lab), body, train_keys="grid.seed = [1, 2]").ok(
        "run", "p.toml"
    )
    assert lab.column("SELECT how FROM reads ORDER BY job_id, path") == ["read", "written", "inherited"]
    lab.write("conf/train.json", '{"lr": 2}')
    outdated = "a job read cache.txt, made from files that had changed since"
    assert f"Warning: {outdated}" in lab.ok("run", "p", "--open")
    assert (count_attempts(lab), get_audited_standing(lab)) == (5, ("confirmatory", None, outdated))


def test_bytes_are_kept_only_of_source_and_of_small_texts_that_git_tracks_or_a_stage_declares(lab):
    contents = {name: f"the content of {name}" for name in ("tracked.txt", "declared.txt", ".env", "api.pem")}
    contents |= {"large.txt": "x" * (limits.MAX_FILE_COPY_BYTES + 1), "binary.dat": "a\0b"}
    for name, content in contents.items():
        lab.write(name, content)
    body = f"for name in {[*contents, 'untracked.txt']}: Path(name).read_bytes()"
    projects.commit_all(projects.write_project(lab, body, train_keys='files = ["declared.txt", ".env"]'))
    projects.run_git(lab, "rm", "-q", "--cached", "declared.txt")
    contents["untracked.txt"] = lab.write("untracked.txt", "private notes").read_text()
    lab.write("unread-draft.txt", "")
    lab.ok("run", "p.toml", "--open")
    lab.ok("export", "-o", "all.zip", "--with-data")

    assert get_read_kinds(lab).keys() == contents.keys() - {".env", "api.pem"}
    with zipfile.ZipFile(lab.directory / "all.zip") as archive:
        exported = b"".join(map(archive.read, archive.namelist()))
    stored = b"".join(path.read_bytes() for path in lab.store.rglob("*") if path.is_file())
    for record in (exported, stored):
        assert {name for name, text in contents.items() if text.encode() in record} == {
            "tracked.txt",
            "declared.txt",
        }
        assert b"unread-draft" not in record


def test_each_attempt_records_the_commit_and_names_files_from_the_root_of_the_work_tree(tmp_path):
    root_lab, lab = Lab(tmp_path), Lab(tmp_path / "experiments")
    root_lab.write("conf.txt", "1")
    projects.write_project(lab, 'Path("../conf.txt").read_text()')
    projects.commit_all(root_lab)
    lab.ok("run", "p.toml")
    first_commit = projects.run_git(root_lab, "rev-parse", "HEAD")
    projects.run_git(root_lab, "commit", "-qm", "Later", "--allow-empty")
    lab.ok("run", "p", "--open")
    assert get_read_kinds(lab) == {"conf.txt": "read"}
    assert lab.column("SELECT git_commit FROM attempts ORDER BY attempt_id") == [
        first_commit,
        projects.run_git(root_lab, "rev-parse", "HEAD"),
    ]


REWRITE_CONFIG = """
config = json.loads(Path("conf/train.json").read_text())
value = config["lr"]
Path("conf/train.json").write_text(json.dumps(config | {"last_seed": job.params["seed"]}, indent=1))
"""


def test_a_config_that_jobs_write_back_makes_them_stale_only_when_a_person_edits_it(lab):
    projects.write_project(write_config_project(lab), REWRITE_CONFIG, train_keys="grid.seed = [1, 2]")
    for _ in range(2):
        lab.ok("run", "p.toml")
    assert count_attempts(lab) == 2
    lab.edit("conf/train.json", '"lr": 1', '"lr": 5')
    assert "file conf/train.json changed" in lab.ok("plan", "p")
    for _ in range(2):
        lab.ok("run", "p", "--open")
    assert (count_attempts(lab), list_logged_values(lab), get_audited_standing(lab)) == (
        5,
        [5, 5],
        NO_CAVEATS,
    )


def test_a_config_that_a_failed_attempt_wrote_back_is_still_tracked_by_the_retry(lab):
    body = f'{REWRITE_CONFIG}if not os.path.exists("mended"): raise OSError'
    assert (
        projects.write_project(write_config_project(lab), body, train_keys="grid.seed = [1]")
        .call("run", "p.toml")
        .code
        == 1
    )
    lab.write("mended", "")
    lab.ok("run", "p", "--retry")
    assert "Changed" not in lab.ok("plan", "p")
    lab.edit("conf/train.json", '"lr": 1', '"lr": 5')
    assert "file conf/train.json changed" in lab.ok("plan", "p")
