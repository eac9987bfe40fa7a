import io
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.errors import CheckError, InputError, RefusedError
from registry.formats.hashing import hash_bytes
from registry.store.cache import DownloadCache
from registry.store.chunks import CHUNK_BYTES, iter_file_chunks, verify_chunks
from registry.store.store import Store
from registry.store.tombstones import OmittedFileError
from registry.store.volume import StoreError
from tests.lab import Lab
from tests.registry import projects, toy
from tests.registry.hosts.servers import reserve_closed_port


@pytest.fixture
def store(s3, tmp_path, monkeypatch):
    for name, value in (s3.env | {"SEALBOOK_CACHE": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    return Store(f"{s3.create_bucket()}/lab")


def overwrite_object(store, digest, content):
    with fsspec.open(f"{store.url}/{digest[:2]}/{digest}", "wb", skip_instance_cache=True) as file:
        file.write(content)


def test_concurrent_readers_on_a_host_fetch_a_file_once(store, s3):
    digest = store.put(b"a split")
    before = s3.count_get_requests(store.url, digest)
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(lambda _: Store(store.url).get(digest), range(4))) == [b"a split"] * 4
    assert s3.count_get_requests(store.url, digest) == before + 1


def test_a_damaged_copy_is_fetched_again(store, tmp_path):
    digest = store.put(b"a split")
    store.get(digest)
    (tmp_path / "store" / digest).write_bytes(b"a spl")
    assert store.get(digest) == (tmp_path / "store" / digest).read_bytes() == b"a split"


def test_a_changed_object_is_never_returned_and_is_repaired_by_a_put(store):
    digest = store.put(b"weights")
    overwrite_object(store, digest, b"w3ights")
    with pytest.raises(CheckError, match="has been changed"):
        store.get(digest)
    assert store.get(store.put(b"weights")) == b"weights"


def test_the_cache_hides_no_damage_from_an_audit(remote_lab, store, inline_jobs):
    toy.write_study(remote_lab).ok("run", "toy.toml", "--open")
    digest = remote_lab.column("SELECT sha256 FROM checkpoints")[0]
    assert (remote_lab.directory.parent / "cache" / "store" / digest).exists()
    overwrite_object(Store(remote_lab.store), digest, b"")
    result = remote_lab.call("audit")
    assert result.code == 1 and digest in result.out


def test_another_bucket_is_the_wrong_store_and_a_dead_server_is_an_outage(store, s3, monkeypatch):
    store.add_registry("abc")
    store.require_matching_registry_id("abc")
    for url in (s3.create_bucket(), "s3://no-such-bucket"):
        with pytest.raises(RefusedError, match="does not belong"):
            Store(url).require_matching_registry_id("abc")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with reserve_closed_port() as bound_socket:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{bound_socket.getsockname()[1]}")
        with pytest.raises(StoreError, match="cannot read from the store"):
            Store(store.url).require_matching_registry_id("abc")


def test_the_least_recently_used_copy_is_evicted(tmp_path):
    cache, files = (
        DownloadCache(tmp_path, 25),
        {hash_bytes(content): content for content in (b"a" * 10, b"b" * 10, b"c" * 10)},
    )
    a, b, c = files
    for age, digest in ((20, a), (10, b)):
        cache.get(digest, files.get)
        os.utime(tmp_path / digest, (time.time() - age,) * 2)
    cache.get(a, None)
    cache.get(c, files.get)
    assert {path.name for path in tmp_path.glob("[!.]*")} == {a, c}


@given(st.lists(st.binary(max_size=40), max_size=20), st.integers(0, 100))
def test_a_cache_returns_what_was_asked_for_and_stays_near_its_limit(tmp_path_factory, contents, limit):
    directory, files = (
        tmp_path_factory.mktemp("cache"),
        {hash_bytes(content): content for content in contents},
    )
    cache = DownloadCache(directory, limit)
    assert [cache.get(hash_bytes(content), files.get) for content in contents] == contents
    assert sum(path.stat().st_size for path in directory.iterdir()) <= 1.1 * limit


def test_an_unwritable_cache_is_bypassed(tmp_path):
    (tmp_path / "file").touch()
    assert DownloadCache(tmp_path / "file" / "cache", 100).get(hash_bytes(b"x"), lambda _: b"x") == b"x"


def test_a_bucket_marks_a_file_omitted_from_an_archive_until_it_is_stored(store):
    present, absent = store.put(b"kept"), hash_bytes(b"absent")
    store.tombstones.record_omitted_files(store.verify_files([present, absent]))
    with pytest.raises(OmittedFileError):
        Store(store.url).get(absent)
    Store(store.url).put(b"absent")
    assert Store(store.url).tombstones.omitted_digests == set()


def test_a_file_of_several_parts_is_streamed_to_a_bucket_and_fetched_once_by_a_host(store, s3, tmp_path):
    content = random.Random(0).randbytes(18 * CHUNK_BYTES + 5)
    store.put_chunks(digest := hash_bytes(content), iter_file_chunks(io.BytesIO(content)))
    assert b"".join(store.get_chunks(digest, len(content))) == content
    before = s3.count_get_requests(store.url, digest)
    assert b"".join(Store(store.url).get_chunks(digest, len(content))) == content
    assert s3.count_get_requests(store.url, digest) == before

    (tmp_path / "store" / digest).write_bytes(content[:-1])
    assert b"".join(store.get_chunks(digest, len(content))) == content
    (tmp_path / "store" / digest).unlink()
    overwrite_object(store, digest, content[:-1])
    with pytest.raises(CheckError, match="has been changed"):
        list(store.get_chunks(digest, len(content)))
    assert list(store.verify_files([digest])) == [digest] and not (tmp_path / "store" / digest).exists()


@pytest.mark.parametrize("count", [1, 3, 18])
def test_a_stream_that_ends_in_an_error_leaves_nothing_in_the_bucket(store, count):
    digest = hash_bytes(b"what it should have been")
    with pytest.raises(InputError):
        store.put_chunks(digest, verify_chunks([bytes(CHUNK_BYTES)] * count, digest, InputError))
    assert "is missing" in str(store.verify_files([digest])[digest])
    bucket = store.url.split("/")[2]
    assert fsspec.filesystem("s3", skip_instance_cache=True).list_multipart_uploads(bucket) == []


def test_a_file_passes_between_jobs_and_through_an_archive_on_s3(remote_lab, inline_jobs, tmp_path):
    train = 'job.file("big", bytes(3_000_000))\njob.file("empty", b"")'
    evaluate = 'value = sum(job.input("train").file(name).stat().st_size for name in ("big", "empty"))'
    projects.write_project(remote_lab, train, evaluate).ok("run", "p.toml", "--open")
    assert remote_lab.column("SELECT estimate FROM results") == [3_000_000]
    remote_lab.ok("export", "-o", tmp_path / "a.zip")
    other = Lab(tmp_path / "other")
    other.env = (
        remote_lab.env | other.env | {"SEALBOOK_STORE": f"{remote_lab.store}-2", "SEALBOOK_CACHE_GB": "0"}
    )
    other.ok("import", tmp_path / "a.zip")
    other.ok("get", 1, "big", "-o", "big")
    assert (other.directory / "big").read_bytes() == bytes(3_000_000)
