"""Hashing, listing and tracing a project's files, without a registry."""

import hashlib
import json
import multiprocessing
import os
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from registry.formats import project_files
from registry.formats.project_files import ProjectSnapshot, hash_project_file
from registry.model.project import Project, TraceSettings
from registry.project import hash_cache, tracing
from registry.project.boundary import ProjectBoundary
from registry.project.listing import list_project_files


def make_project(directory):
    return Project(str(directory), str(directory))


def trace_file_access(tmp_path, action):
    root, journal = tmp_path / "project", tmp_path / "journal"
    for directory in (root, journal):
        directory.mkdir(exist_ok=True)
    with tracing.trace_files(journal, TraceSettings(make_project(root))):
        action(root)
    return tracing.collect_trace(journal)


@given(
    st.lists(st.sampled_from([b"a", b"\n", b"\r", b"\r\n"])).map(b"".join), st.sampled_from(["a.py", "a.txt"])
)
@example(b"a" * (2**20 - 1) + b"\r\nb", "a.py")
def test_a_hash_ignores_line_ends_in_source_alone_and_the_tracer_agrees(tmp_path_factory, content, name):
    directory = tmp_path_factory.mktemp("hashed")
    (directory / "project").mkdir()
    (directory / "project" / name).write_bytes(content)
    expected = hashlib.sha256(content.replace(b"\r\n", b"\n") if name == "a.py" else content).hexdigest()
    assert hash_project_file(str(directory / "project" / name)) == expected
    assert [
        read.sha256 for read in trace_file_access(directory, lambda root: (root / name).read_bytes()).reads
    ] == [expected]


def test_a_hash_is_cached_between_commands_until_the_file_changes_in_any_way(tmp_path, monkeypatch):
    hashed_paths, path = [], tmp_path / "large.bin"
    monkeypatch.setattr(hash_cache, "_MIN_AGE_SECONDS", -1)
    monkeypatch.setattr(
        hash_cache, "hash_project_file", lambda file: hashed_paths.append(file) or hash_project_file(file)
    )

    def hash_with_new_cache():
        with hash_cache.FileHashCache() as cache:
            return cache.get_hash(str(path))

    path.write_bytes(b"a" * 2_000_000)
    assert (hash_with_new_cache() == hash_with_new_cache(), len(hashed_paths)) == (True, 1)
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(b"b" * 2_000_000)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hash_with_new_cache() == hashlib.sha256(b"b" * 2_000_000).hexdigest()


def test_a_listing_excludes_environments_caches_and_credentials_and_handles_a_symlink_cycle(tmp_path):
    included = ["conf/a.yaml", "src/tokenizer.py", ".gitignore"]
    excluded = [
        ".git/HEAD",
        "env/lib/site-packages/x.py",
        "__pycache__/a.pyc",
        ".env.local",
        "conf/secrets.yaml",
    ]
    for name in (*included, *excluded):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "conf" / "up").symlink_to(tmp_path)
    assert list_project_files(
        ProjectBoundary(make_project(tmp_path)), [str(tmp_path)], lambda _: False
    ).files.keys() == set(included)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_reads_of_a_child_are_traced(tmp_path, method):
    def read_in_child(root):
        child = multiprocessing.get_context(method).Process(target=Path.read_text, args=[root / "prompt.txt"])
        child.start()
        child.join()

    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "prompt.txt").write_text("Think first.")
    assert [read.name for read in trace_file_access(tmp_path, read_in_child).reads] == ["prompt.txt"]


def test_a_rename_target_counts_as_written_and_an_unchanged_file_opened_for_update_does_not(
    tmp_path,
):
    def access_files(root):
        (root / "new.partial").write_text("1")
        (root / "new.partial").rename(root / "new.txt")
        (root / "new.txt").read_text()
        (root / "mapped.dat").open("r+b").close()

    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "mapped.dat").write_text("2")
    trace = trace_file_access(tmp_path, access_files)
    assert (list(trace.writes), [(read.name, read.rewritten) for read in trace.reads]) == (
        ["new.txt"],
        [("mapped.dat", False)],
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [("a", True), ("b", False), ("large", None), ("new", False), ("../lib/x", False), ("../library/x", None)],
)
def test_a_snapshot_knows_what_it_covers(name, expected):
    snapshot = ProjectSnapshot.from_hashes([".", "../lib"], {"a": "1" * 64, "b": "2" * 64, "large": ""})
    assert ProjectSnapshot.decode(snapshot.encode()).has_file(name, "1" * 64) is expected


def test_the_stored_formats_never_change():
    """The expected values are written out from the formats' definitions."""

    def hash_text(text):
        return hashlib.sha256(text.encode()).hexdigest()

    snapshot = ProjectSnapshot.from_hashes(["."], {"a.txt": "f" * 64, "large": project_files.UNKNOWN_HASH})
    assert json.loads(snapshot.encode()) == {
        "folders": ["."],
        "files": {hash_text("a.txt")[:32]: "f" * 32, hash_text("large")[:32]: ""},
    }
    rows = [("b", "2", "written", 7), ("a", "1", "read", None)]
    assert project_files.hash_read_set(rows) == hash_text('[["a","1","read",null],["b","2","written",7]]')
    change_record = project_files.summarize_change({"b": None, "a": "1"})
    assert change_record == {"sha256": hash_text('{"a":"1","b":null}'), "n": 2, "paths": ["a", "b"]}
    assert project_files.build_replacement_job_context({"x": 1}, change_record) == {
        "x": 1,
        "changes": [change_record],
    }
