"""Files and directories that a job stores, and the copies that later jobs and `sealbook get` make of them."""

import hashlib
import random
import zipfile
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from registry.job import file_discovery, files
from registry.store.chunks import CHUNK_BYTES
from tests.lab import Lab
from tests.registry import projects, toy
from tests.registry.audit.test_tampering import disable_triggers, rewrite_ledger
from tests.test_manual import ROOT, parse_sealbook_commands, read_code_blocks

pytestmark = pytest.mark.usefixtures("inline_jobs")


def write_files(directory, contents):
    for path, content in contents.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_bytes(content)
    return directory


def read_tree(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def run_stage(lab, body):
    return lab.call("run", toy.write_one_stage(lab, body))


def read_stored_contents(lab):
    return [path.read_bytes() for path in lab.store.glob("??/*")]


def test_any_directory_round_trips_through_a_later_job_get_and_an_archive(lab, tmp_path_factory):
    rng, external_directory = random.Random(3), tmp_path_factory.mktemp("outside")
    parts, sizes = ["a", "b c", "é", ".h", "..d", "[red]", "x" * 200], [0, 1, 9, CHUNK_BYTES, CHUNK_BYTES + 1]
    directories = {
        f"sets/{n}": {
            "/".join(rng.choices(parts, k=rng.randint(1, 3))) + f".{i}": rng.randbytes(rng.choice(sizes))
            for i in range(rng.randint(1, 4))
        }
        for n in range(6)
    }
    for name, contents in directories.items():
        write_files(external_directory / name, contents)
    train = f"for name in {list(directories)}: job.file(name, Path({str(external_directory)!r}, name))"
    evaluate = f"""
        import shutil
        for name in job.input("train").files:
            shutil.copytree(job.input("train").file(name), Path({str(external_directory)!r}, "read", name))
        """
    projects.write_project(lab, train, evaluate).ok("run", "p.toml", "--open")
    lab.ok("export", "-o", external_directory / "a.zip")
    other_lab = Lab(external_directory / "other")
    other_lab.ok("import", external_directory / "a.zip")
    other_lab.ok("audit")
    for name, contents in directories.items():
        other_lab.ok("get", 1, name, "-o", name)
        assert (
            read_tree(other_lab.directory / name) == read_tree(external_directory / "read" / name) == contents
        )
        rows = lab.sql("SELECT path, size, sha256 FROM files WHERE name = :n AND in_folder = 1", n=name)
        assert {tuple(row.values()) for row in rows} == {
            (path, len(content), hashlib.sha256(content).hexdigest()) for path, content in contents.items()
        }


def test_a_copy_keeps_its_suffix_is_writable_untraced_and_deleted_after_the_job(lab):
    train = 'Path("m.keras").write_text("7")\njob.file("model", "m.keras")\njob.file("a/b.txt", b"8")'
    evaluate = """
        job.split("test")
        first = job.input("train").file("model")
        first.write_text("edited")
        second, other = job.input("train").file("model"), job.input("train").file("a/b.txt")
        value = int(second.read_text() + other.read_text())
        job.file("edited", first)
        job.file("places", json.dumps([str(second), str(other)]).encode())
        """
    lab.env["SEALBOOK_CACHE"] = str(lab.directory / "inside")
    projects.write_project(lab, train, evaluate).ok("run", "p.toml", "--open")
    assert lab.column("SELECT estimate FROM results") == [78]
    assert projects.get_audited_standing(lab) == ("confirmatory", None, None)
    assert set(projects.get_read_kinds(lab, "evaluate")) <= {"evaluate.py"}
    assert lab.column("SELECT path FROM written_file") == ["m.keras"]
    assert "file model, file a/b.txt" in lab.ok("why", 1)
    lab.ok("get", 2, "places", "-o", "places")
    paths = [Path(path) for path in (lab.directory / "places").read_text().split('"')[1::2]]
    assert [(path.name, path.exists()) for path in paths] == [("m.keras", False), ("b.txt", False)]


def test_reading_a_held_out_jobs_file_exposes_the_reader(lab):
    later_stage = '[[stage]]\nname = "after"\nrun = "after.py:after"\nneeds = ["evaluate"]'
    projects.write_project(
        lab, evaluate='job.file("n", str(918000 + 273).encode())', evaluate_keys=later_stage
    )
    lab.write(
        "after.py", 'def after(job):\n    print(job.input("evaluate").file("n").read_text())\n    1 / 0'
    )
    result = lab.call("run", "p.toml", "--open")
    assert result.code == 1 and "918273" not in result.text + lab.ok("logs", 3)
    assert "918273" in lab.ok("logs", 3, "--reveal")


def test_credentials_and_the_registry_are_excluded_from_a_stored_directory(lab):
    secrets = [".env", "a/.env.local", "a/id_rsa", ".aws/config", "credentials/x", ".git/config", "token"]
    write_files(lab.directory / "out", dict.fromkeys(secrets, b"canary") | {"tokenizer.json": b"{}"})
    (lab.directory / "out" / "settings").symlink_to(".env")
    (lab.directory / "out" / "cloud").symlink_to(".aws/config")
    lab.db = lab.env["SEALBOOK_DB"] = str(lab.directory / "out" / "book" / "r.db")
    lab.store = lab.directory / "out" / "book" / "artifacts"
    result = run_stage(lab, 'job.file("out", "out")')
    assert result.code == 0 and "stored without its credentials" in result.err and ".env" in result.err
    assert lab.column("SELECT path FROM files") == ["tokenizer.json"]
    assert b"{}" in read_stored_contents(lab) and b"canary" not in read_stored_contents(lab)


def test_symlinks_are_followed_within_the_directory_and_in_a_hugging_face_snapshot(lab):
    model = write_files(
        lab.directory / "models--a--b", {"blobs/1f": b"weights", "snapshots/9c/config.json": b"{}"}
    )
    (model / "snapshots/9c/model.bin").symlink_to("../../blobs/1f")
    (model / "snapshots/9c/same.json").symlink_to("config.json")
    (lab.directory / "latest").symlink_to(model / "snapshots/9c")
    assert run_stage(lab, 'job.file("model", "latest")').code == 0
    lab.ok("get", 1, "model", "-o", "copy")
    assert read_tree(lab.directory / "copy") == {
        "config.json": b"{}",
        "model.bin": b"weights",
        "same.json": b"{}",
    }
    assert not any(path.is_symlink() for path in (lab.directory / "copy").iterdir())


@pytest.mark.parametrize(
    ("body", "code", "expected_message"),
    [
        *(
            (f'job.file({name!r}, b"")', 2, "name must be like")
            for name in ("../a", "/a", "a/../b", ".", "a/")
        ),
        ('job.file("a", "absent.pkl")', 2, "absent.pkl': No such file"),
        ('job.file("a", "")', 2, "the path is empty"),
        ('job.file("a", "text " * 100)', 2, "the path of one that exists, or bytes"),
        ('job.file("a", {"a": "model"})', 2, "a path or bytes, not dict"),
        ('os.mkdir("empty"); job.file("a", "empty")', 2, "holds no file"),
        ('os.mkfifo("d/pipe"); job.file("a", "d")', 2, "is a pipe"),
        (
            'os.symlink("../one.py", "d/link"); job.file("a", "d")',
            2,
            "does not lead to a file in the directory",
        ),
        ('os.symlink(".", "d/link"); job.file("a", "d")', 2, "does not lead to a file in the directory"),
        ('os.symlink("link", "d/link"); job.file("a", "d")', 2, "Cannot store"),
        ('open("d/a\\\\b", "w"); job.file("a", "d")', 2, "has a backslash"),
        ('open(b"d/\\xff", "w"); job.file("a", "d")', 2, "broken Unicode"),
        ('job.file("a", ".env")', 3, "named like a credential"),
        ('os.symlink(".env", "link"); job.file("a", "link")', 3, "named like a credential"),
        ('job.file("a", ".sealbook/registry.db")', 3, "belongs to the registry"),
        ('open("d/big", "w").truncate(10**11 + 1); job.file("a", "d")', 2, "limit of 100,000,000,000"),
        ('[open(f"d/{n}", "w") for n in range(3)]; job.file("a", "d")', 2, "at most 3 files"),
    ],
)
def test_invalid_file_arguments_are_refused_before_any_file_is_stored(
    lab, monkeypatch, body, code, expected_message
):
    monkeypatch.setattr(file_discovery, "MAX_DIRECTORY_FILES", 3)
    write_files(lab.directory, {"d/first": b"canary", ".env": b"canary"})
    result = lab.call("run", toy.write_one_stage(lab, body, 'ignore = ["d"]'))
    (lab.directory / "d" / "big").unlink(missing_ok=True)
    assert (result.code, expected_message in result.err, "Traceback" in result.err) == (code, True, False), (
        result.err
    )
    assert b"canary" not in read_stored_contents(lab)


def test_a_job_can_continue_after_an_input_error_and_keeps_the_first_file_of_a_name(lab):
    body = """
        for content in ("absent", b"first", "d"):
            try:
                job.file("a", content)
            except registry.InputError:
                pass
        """
    write_files(lab.directory, {"d/second": b"second"})
    assert run_stage(lab, body).code == 0
    assert lab.sql("SELECT path, size FROM files") == [{"path": "a", "size": 5}]
    assert b"second" not in read_stored_contents(lab)


@pytest.mark.parametrize("change", [{"a": b"tw0"}, {"a": b"two more"}, {"new": b""}])
def test_a_directory_that_changes_while_it_is_stored_is_not_recorded(lab, monkeypatch, change):
    directory, chunks_of = write_files(lab.directory / "d", {"a": b"two"}), files.iter_file_chunks
    monkeypatch.setattr(
        files, "iter_file_chunks", lambda file: (list(chunks_of(file)), write_files(directory, change))[0]
    )
    result = run_stage(lab, 'job.file("a", "d")')
    assert result.code == 2 and "changed while it was being stored" in result.err
    assert lab.sql("SELECT * FROM files") == []
    assert all(hashlib.sha256(path.read_bytes()).hexdigest() == path.name for path in lab.store.glob("??/*"))


def test_the_example_in_the_manual_searches_and_passes_on_its_model(lab):
    projects.write_project(lab)
    for stage in ("train.py", "evaluate.py"):
        lab.write(stage, read_code_blocks(ROOT / "docs" / "outputs.md", "python")[0])
    lab.ok("run", "p.toml", "--open")
    for command in parse_sealbook_commands(
        "".join(read_code_blocks(ROOT / "docs" / "outputs.md", "console"))
    ):
        lab.ok(*command)
    assert lab.column("SELECT number FROM trials") == [0, 1, 2]
    assert lab.column("SELECT mean FROM scores")[0] > 0.9


def test_an_unknown_name_gets_a_hint(lab):
    projects.write_project(lab, 'job.file("model", b"")', 'job.input("train").file("modle")')
    result = lab.call("run", "p.toml", "--rehearse", "test=validation")
    assert result.code == 2 and 'Did you mean "model"?' in result.err


def test_a_corrupt_file_fails_audit_get_and_export_and_blocks_the_opening(lab):
    write_files(lab.directory, {"d/a": b"sound", "d/b": b"model"})
    projects.write_project(lab, 'job.file("d", "d")').ok("run", "p.toml")
    digest = hashlib.sha256(b"model").hexdigest()
    (lab.store / digest[:2] / digest).write_bytes(b"m0del")
    for command in (["audit"], ["get", 1, "d", "-o", "out/d"], ["export", "-o", "out/a.zip"]):
        result = lab.call(*command)
        assert result.code == 1 and digest in result.text
    assert not list((lab.directory / "out").iterdir())
    assert lab.call("run", "p", "--open").code == 3


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ("path = '../../escaped' || position", 3),
        ("path = '{directory}/escaped' || position", 3),
        ("path = ''", 3),
        ("path = 'same'", 1),
        ("path = CASE position WHEN 0 THEN 'a' ELSE 'a/b' END", 1),
        ("in_folder = 0", 1),
    ],
)
def test_a_forged_listing_is_neither_imported_nor_written_out(tmp_path, change, code):
    forger, reviewer = Lab(tmp_path / "forger"), Lab(tmp_path / "reviewer")
    write_files(forger.directory, {"d/a": b"1", "d/b": b"2"})
    projects.write_project(forger, 'job.file("d", "d")', 'job.input("train").file("d")').ok("run", "p.toml")
    with disable_triggers(forger, "saved_file") as client:
        client.execute(f"UPDATE saved_file SET {change.format(directory=tmp_path)}")
    rewrite_ledger(forger)
    forger.ok("export", "-o", "a.zip")
    assert reviewer.call("import", forger.directory / "a.zip").code == code
    assert forger.call("get", 1, "d", "-o", "out").code == code
    assert forger.call("run", "p", "--rehearse", "test=validation").code == code
    assert not [*tmp_path.rglob("escaped*"), *reviewer.directory.iterdir(), *forger.directory.glob("out")]


def test_get_writes_no_file_if_the_recorded_size_is_forged(lab):
    assert run_stage(lab, 'job.file("a", b"12345")').code == 0
    for size, expected_message in {1: "not of the size", 10**18: "are free"}.items():
        with disable_triggers(lab, "saved_file") as client:
            client.execute(f"UPDATE saved_file SET size = {size}")
        assert expected_message in lab.call("get", 1, "a", "-o", "out").err
    assert not (lab.directory / "out").exists()


def test_an_archive_without_weights_still_has_the_files(lab):
    assert run_stage(lab, 'job.file("a", b"model")').code == 0
    lab.ok("export", "-o", "a.zip", "--without-weights")
    with zipfile.ZipFile(lab.directory / "a.zip") as archive:
        assert archive.read(f"files/{hashlib.sha256(b'model').hexdigest()}") == b"model"


def test_get_distinguishes_outputs_with_the_same_name_and_never_overwrites(lab):
    body = """
        job.file("m", b"file")
        job.save("m", {"x": [0]})
        job.checkpoint("m", {"x": [1]})
        job.checkpoint("m", {"x": [2]}, seed=2)
        job.checkpoint("m", {"x": [3]}, seed=2, arm="wide")
        """
    assert run_stage(lab, body).code == 0
    assert "--kind checkpoint --arm wide --seed 2" in lab.call("get", 1, "m", "-o", "out").err
    choices = [["--kind", "arrays"], ["--kind", "checkpoint"], ["--seed", 2], ["--arm", "wide"]]
    for number, options in enumerate(choices):
        lab.ok("get", 1, "m", "-o", number, *options)
        assert load_file(lab.directory / str(number))["x"].tolist() == [number]

    (lab.directory / "dangling").symlink_to("nowhere")
    (lab.directory / "empty").mkdir()
    before = sorted(lab.directory.iterdir()), (lab.directory / "0").read_bytes()
    for arguments, expected_message in {
        (1, "m", "-o", "0"): "exists already",
        (1, "m", "-o", "dangling"): "exists already",
        (1, "m", "-o", "empty"): "exists already",
        (1, "m", "-o", "0/under"): "Cannot write",
        (1, "\x1b[2J", "-o", "out"): 'nothing named "\\x1b[2J"',
        (10**25, "m", "-o", "out"): "has stored no file",
    }.items():
        result = lab.call("get", *arguments, "--kind", "file")
        assert (result.code, expected_message in result.err) == (2, True), result.err
    assert (sorted(lab.directory.iterdir()), (lab.directory / "0").read_bytes()) == before
