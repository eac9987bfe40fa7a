"""A store on an SFTP server."""

import io
import os
import random
import sys
from unittest import mock

import fsspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from registry.errors import InputError
from registry.formats.hashing import hash_bytes
from registry.store.store import Store
from registry.store.volume import StoreError, Volume, VolumeFile
from tests.lab import Lab
from tests.registry import toy
from tests.registry.inline import run_jobs_inline

LARGE = random.Random(0).randbytes(5_000_000)  # more than one buffer


@pytest.fixture
def volume(sftp, tmp_path):
    """A volume whose root directory does not exist yet."""
    return Volume(f"{sftp.url}/{tmp_path.name}/new/store")


def read_server_files(sftp, volume):
    root = sftp.root / volume.url.removeprefix(f"{sftp.url}/")
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_directories_are_created_and_files_are_replaced_listed_and_removed(sftp, volume):
    assert (volume.read("a/b/c"), volume.get_size("a/b/c"), volume.open("a/b/c")) == (None, None, None)
    assert (volume.list_names("a"), volume.list_files_recursively("a")) == (set(), [])
    for name, chunks in (("a/b/c", [b"old"]), ("a/b/c", [LARGE, b"!"]), ("a/empty", [])):
        volume.write(name, chunks)
    assert read_server_files(sftp, volume) == {"a/b/c": LARGE + b"!", "a/empty": b""}
    assert (volume.read("a/b/c"), volume.read("a/empty")) == (LARGE + b"!", b"")
    assert (volume.list_names(""), volume.list_names("a")) == ({"a"}, {"b", "empty"})
    assert set(volume.list_files_recursively("a")) == {
        VolumeFile("a/b/c", len(LARGE) + 1),
        VolumeFile("a/empty", 0),
    }
    assert set(volume.list_files_recursively("")) == set(volume.list_files_recursively("a"))
    for _ in range(2):
        volume.remove("a/empty")
        volume.remove_file_and_directory("a/b/c")
    assert volume.list_names("a") == set()


def test_modification_time_comes_from_the_server(sftp):
    (sftp.root / "dated").touch()
    os.utime(sftp.root / "dated", (1_000_000, 2_000_000))
    assert (
        Volume(sftp.url).get_modification_time("dated"),
        Volume(sftp.url).get_modification_time("absent"),
    ) == (2_000_000, None)


def test_a_file_is_invisible_until_complete_and_an_error_keeps_the_old_one(sftp, volume):
    volume.write("file", [b"old"])
    with pytest.raises(InputError), volume.open_for_writing("file") as file:
        file.write(LARGE)
        file.flush()
        assert volume.read("file") == b"old"
        raise InputError
    assert read_server_files(sftp, volume) == {"file": b"old"}


@pytest.mark.parametrize("offset", [0, 1 << 20, len(LARGE) // 32768 * 32768])
def test_a_write_that_fails_on_the_server_raises(sftp, volume, monkeypatch, offset):
    volume.write("file", [b"old"])
    monkeypatch.setattr(sftp, "fails_at", offset)
    with pytest.raises(StoreError, match="cannot write to the store"):
        volume.write("file", [LARGE])
    assert read_server_files(sftp, volume) == {"file": b"old"}


def test_a_server_that_cannot_replace_a_file_keeps_the_old_one(sftp, volume, monkeypatch):
    monkeypatch.setattr(sftp, "has_posix_rename", False)
    volume.write("file", [b"old"])
    with pytest.raises(StoreError, match="posix-rename"):
        volume.write("file", [b"new"])
    assert read_server_files(sftp, volume) == {"file": b"old"}


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 110_000), st.integers(0, 70_000)), max_size=4))
def test_a_file_reads_from_any_offset_like_a_local_one(sftp, reads):
    volume, content = Volume(f"{sftp.url}/seeking"), LARGE[:100_000]
    volume.write("file", [content])
    with volume.open("file") as remote, io.BytesIO(content) as local:
        for position, count in reads:
            assert (remote.seek(position), remote.read(count)) == (local.seek(position), local.read(count))


def test_threads_verify_files_concurrently(sftp, volume):
    store = Store(volume.url)
    digests = [store.put(LARGE[start : start + 100_000]) for start in range(24)]
    absent = hash_bytes(b"absent")
    assert list(store.verify_files([*digests, absent])) == [absent]


def test_a_connection_that_the_server_dropped_is_reopened(sftp, volume):
    volume.write("file", [b"kept"])
    sftp.drop_connections()
    assert volume.read("file") == b"kept"


@pytest.mark.parametrize(
    ("missing", "expected_message"),
    [("known_hosts", "host key is not in"), ("key_filename", "cannot log in")],
)
def test_an_unknown_host_or_a_missing_key_raises_and_is_not_a_missing_file(
    sftp, tmp_path, missing, expected_message
):
    client_settings = sftp.settings | {missing: str(tmp_path / "nothing")}
    with (
        mock.patch.dict(fsspec.config.conf, sftp=client_settings),
        pytest.raises(StoreError, match=expected_message),
    ):
        Volume(f"{sftp.url}/store").read("file")


def test_without_paramiko_the_extra_is_named(sftp, monkeypatch):
    monkeypatch.setitem(sys.modules, "paramiko", None)
    with pytest.raises(InputError, match=r"\.\[sftp\]"):
        Volume(f"{sftp.url}/store")


def test_a_study_runs_on_an_sftp_store_with_snapshots_and_forked_children(
    sftp, single_host_results, tmp_path
):
    lab = toy.write_study(Lab(tmp_path))
    lab.env |= sftp.env | {"SEALBOOK_STORE": f"{sftp.url}/labs/first"}
    with run_jobs_inline():
        lab.ok("run", "toy.toml", "--open")
    assert toy.read_deterministic_rows(lab) == single_host_results
    body = """
        if not job.resumed:
            for content in ("first", "second"):
                (job.workdir / "state").write_text(content)
                job.snapshot()
            raise ValueError
        job.file("before", (job.workdir / "state").read_bytes())
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=lambda: job.file("child", b"c"))
        child.start(), child.join()
        job.file("after", b"a")
        """
    assert lab.call("run", toy.write_one_stage(lab, body)).code == 1
    lab.ok("run", "one", "--retry")
    stored_digests = lab.column("SELECT sha256 FROM files")
    assert sorted(stored_digests) == sorted(map(hash_bytes, (b"second", b"c", b"a")))
    assert "clean" in lab.ok("audit")


@pytest.mark.parametrize(
    ("parent_mode", "expected_modes"), [(0o755, {0o700, 0o600}), (0o2775, {0o2770, 0o660})]
)
def test_a_new_store_is_private_unless_its_parent_is_shared(sftp, tmp_path, parent_mode, expected_modes):
    (parent := sftp.root / tmp_path.name).mkdir()
    parent.chmod(parent_mode)
    url = f"{sftp.url}/{parent.name}/new/store"
    Store(url).add_registry("0" * 32)
    Store(url).put(b"content")
    assert {path.stat().st_mode & 0o7777 for path in parent.rglob("*")} == expected_modes
