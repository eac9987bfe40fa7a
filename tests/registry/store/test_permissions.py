"""A new registry and cache are private, unless their parent directory is set up for a group."""

import os
import stat
import struct

import pytest

from registry.execution.worker.attempt_directory import LockedDirectory
from registry.permissions import create_directory
from registry.project import hash_cache
from registry.store.cache import DownloadCache
from registry.store.store import Store
from tests.registry import toy

PRIVATE, SHARED, WORLD_READABLE = (0o700, 0o600), (0o770, 0o660), (0o755, 0o644)  # of directories and files
STAGE = "job.file('note', b'text'); print('output')"


@pytest.fixture(autouse=True)
def common_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def set_default_acl(directory, group_bits):
    """As `setfacl -d -m u::rwx,g::BITS,o::rx`, in the kernel's binary format."""
    entries = [(0x01, 7), (0x04, group_bits), (0x20, 5)]
    value = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", tag, bits, -1) for tag, bits in entries)
    try:
        os.setxattr(directory, "system.posix_acl_default", value)
    except (AttributeError, OSError):
        pytest.skip("this file system has no POSIX ACLs")


@pytest.fixture(params=["755", "775", "2755", "2775", "default-acl"])
def parent(request, tmp_path):
    """An empty directory, and the modes that are expected of what Sealbook creates in it."""
    (directory := tmp_path / "parent").mkdir()
    if request.param == "default-acl":
        set_default_acl(directory, 7)
    else:
        directory.chmod(int(request.param, 8))
    return directory, SHARED if request.param in ("2775", "default-acl") else PRIVATE


def assert_modes(paths, expected_modes):
    modes = {path: stat.S_IMODE(path.stat().st_mode) & 0o777 for path in paths}
    assert modes
    assert {str(p): oct(mode) for p, mode in modes.items() if mode != expected_modes[p.is_file()]} == {}


def test_a_new_registry_has_the_modes_that_its_parent_implies(lab, inline_jobs, parent):
    directory, expected_modes = parent
    lab.env["SEALBOOK_DB"] = str(directory / ".sealbook/registry.db")
    lab.ok("run", toy.write_one_stage(lab, STAGE, data=True))
    assert_modes(directory.rglob("*"), expected_modes)
    if directory.stat().st_mode & stat.S_ISGID:
        assert all(path.stat().st_mode & stat.S_ISGID for path in directory.rglob("*/"))


def test_a_database_in_an_existing_directory_and_its_wal_have_those_modes(lab, parent):
    directory, expected_modes = parent
    mode_before, lab.db = directory.stat().st_mode, directory / "lab.db"
    with lab.open_registry():
        assert {"lab.db-wal", "lab.db-shm", "lab.db.lock", "artifacts"} < {
            p.name for p in directory.iterdir()
        }
        assert_modes(directory.rglob("*"), expected_modes)
    assert directory.stat().st_mode == mode_before


@pytest.mark.parametrize("store_path", [".", "new/store"])
def test_an_import_into_a_separate_store_has_those_modes(lab, inline_jobs, tmp_path, store_path):
    lab.ok("run", toy.write_one_stage(lab, STAGE))
    lab.ok("export", "-o", "backup.zip")
    for mode, expected_modes in ((0o755, PRIVATE), (0o2775, SHARED)):
        (directory := tmp_path / oct(mode)).mkdir()
        directory.chmod(mode)
        lab.env = {"SEALBOOK_DB": str(directory / "db/lab.db"), "SEALBOOK_STORE": str(directory / store_path)}
        lab.ok("import", "backup.zip")
        assert_modes(directory.rglob("*"), expected_modes)


def test_a_new_cache_has_those_modes(parent, monkeypatch, tmp_path):
    directory, expected_modes = parent
    monkeypatch.setenv("SEALBOOK_CACHE", str(directory / "cache"))
    monkeypatch.setattr(hash_cache, "_MIN_AGE_SECONDS", -1)
    DownloadCache.from_environment().get("0" * 64, lambda _: b"content")
    (tmp_path / "data.bin").write_bytes(bytes(1_000_000))
    with hash_cache.FileHashCache() as file_hashes:
        file_hashes.get_hash(str(tmp_path / "data.bin"))
    assert len(list(directory.glob("cache/*/*"))) == 3  # a copy, its lock, and the hashes
    assert_modes(directory.rglob("*"), expected_modes)


def test_a_running_jobs_directory_is_private_even_in_a_shared_cache(parent, monkeypatch):
    directory, expected_modes = parent
    monkeypatch.setenv("SEALBOOK_CACHE", str(directory / "cache"))
    locked_directory = LockedDirectory.create("0" * 32, "1")
    assert_modes([directory / "cache", directory / "cache/orders"], expected_modes)
    assert_modes([locked_directory.path], PRIVATE)
    locked_directory.remove()


def test_a_default_acl_that_denies_the_group_is_not_widened(tmp_path):
    set_default_acl(tmp_path, 0)
    create_directory(tmp_path / "store")
    Store(str(tmp_path / "store")).put(b"content")
    assert_modes(tmp_path.rglob("*"), PRIVATE)


def test_an_existing_registry_keeps_its_modes_and_its_readers_can_read_new_files(lab, inline_jobs):
    lab.ok("run", toy.write_one_stage(lab, STAGE))
    for path in (root := lab.directory / ".sealbook", *root.rglob("*")):
        path.chmod(WORLD_READABLE[path.is_file()])
    lab.ok("run", toy.write_one_stage(lab, "job.file('other', b'more')", name="two"))
    assert_modes([root, *root.rglob("*")], WORLD_READABLE)
