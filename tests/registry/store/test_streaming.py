import gc
import os
from pathlib import Path

import numpy as np
import psutil
import pytest

from registry import CheckError, InputError
from registry.formats.arrays import build_array_file, decode_arrays, encode_arrays
from registry.formats.hashing import hash_bytes
from registry.store import memory_map, verified_files
from registry.store.chunks import split_into_chunks
from registry.store.scratch import ScratchStore
from registry.store.store import Store, get_digest_path
from tests.registry.memory import MB, measure_peak_bytes

LARGE_ARRAYS = {"x": np.arange(3_000_000, dtype=np.float32), "odd": np.ones(3, bool), "none": np.ones((0, 2))}
LARGE_DIGEST = hash_bytes(encode_arrays(LARGE_ARRAYS))


@pytest.fixture(params=["local", "remote", "remote without a cache"])
def store(request, tmp_path, monkeypatch):
    monkeypatch.setenv("SEALBOOK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SEALBOOK_CACHE_GB", "0" if "without" in request.param else "1")
    new_store = Store(str(tmp_path / "store") if request.param == "local" else f"memory://{tmp_path}")
    assert new_store.put_stream(build_array_file(LARGE_ARRAYS).iter_chunks) == LARGE_DIGEST
    yield new_store
    new_store.volume.remove(get_digest_path(LARGE_DIGEST))


@pytest.fixture
def local_store(tmp_path):
    (store := Store(str(tmp_path))).put(encode_arrays(LARGE_ARRAYS))
    return store


def flip_a_bit(store):
    content = bytearray(store.volume.read(get_digest_path(LARGE_DIGEST)))
    content[-100] ^= 1
    if store.volume.directory:
        with (store.volume.directory / get_digest_path(LARGE_DIGEST)).open("r+b") as file:
            file.write(content)
    else:
        store.volume.write(get_digest_path(LARGE_DIGEST), [bytes(content)])


def list_memory_maps(store):
    return [
        memory_map
        for memory_map in psutil.Process().memory_maps(grouped=False)
        if memory_map.path.startswith(store.url)
    ]


def test_mutating_arrays_affects_neither_the_store_nor_another_reader(store):
    first, second = (
        decode_arrays(store.get_buffer(LARGE_DIGEST)),
        decode_arrays(store.get_buffer(LARGE_DIGEST)),
    )
    first["x"] *= 2
    first["odd"][:] = False
    assert first["x"][-1] == 5_999_998
    assert (
        encode_arrays(second)
        == encode_arrays(decode_arrays(store.get_buffer(LARGE_DIGEST)))
        == store.fetch(LARGE_DIGEST)
        == encode_arrays(LARGE_ARRAYS)
    )


def test_a_damaged_file_is_never_returned_and_is_replaced_by_a_put(store):
    flip_a_bit(store)
    with pytest.raises(CheckError, match="has been changed"):
        store.get_buffer(LARGE_DIGEST)
    assert store.put_stream(build_array_file(LARGE_ARRAYS).iter_chunks) == LARGE_DIGEST
    assert store.get_buffer(LARGE_DIGEST) == encode_arrays(LARGE_ARRAYS)


def test_a_file_that_is_missing_is_named(store):
    with pytest.raises(CheckError, match="is missing"):
        store.get_buffer("0" * 64)


def test_a_scratch_store_reads_from_the_real_store_and_never_writes_to_it(store, tmp_path):
    scratch = ScratchStore(str(tmp_path / "scratch"), store)
    assert scratch.get_buffer(LARGE_DIGEST) == encode_arrays(LARGE_ARRAYS)
    new = scratch.put_stream(lambda: [b"new"])
    assert list(store.verify_files([new])) == [new] and not scratch.verify_files([new])


def test_a_stream_that_fails_leaves_nothing(store):
    def yield_chunks_then_fail():
        yield from split_into_chunks(bytes(3 * MB))
        raise InputError("no more")

    before = store.volume.list_names("")
    with pytest.raises(InputError, match="no more"):
        store.put_stream(yield_chunks_then_fail)
    assert store.volume.list_names("") == before


def test_a_local_store_reads_the_content_once_and_keeps_an_intact_copy(local_store):
    path, chunks = (
        Path(local_store.url, get_digest_path(LARGE_DIGEST)),
        build_array_file(LARGE_ARRAYS).iter_chunks(),
    )
    before = path.stat().st_ino
    assert local_store.put_stream(lambda: chunks) == LARGE_DIGEST
    assert path.stat().st_ino == before and not list(Path(local_store.url).rglob(".partial-*"))
    chunks = iter([b"a", b"b"])
    assert local_store.get(local_store.put_stream(lambda: chunks)) == b"ab"


def test_content_that_changes_between_hashing_and_uploading_is_refused(tmp_path):
    store, versions = Store(f"memory://{tmp_path}"), iter([b"first", b"second"])
    with pytest.raises(InputError, match="changed while"):
        store.put_stream(lambda: [next(versions)])
    assert store.volume.list_names("") == {"pins"}


def test_mapped_files_take_no_memory_or_descriptors_and_are_released(local_store):
    arrays, descriptors = [], psutil.Process().num_fds()
    assert (
        measure_peak_bytes(
            lambda: arrays.extend(
                decode_arrays(local_store.get_buffer(LARGE_DIGEST))["x"][5:] for _ in range(50)
            )
        )
        < 4 * MB
    )
    gc.collect()
    assert psutil.Process().num_fds() <= descriptors and len(list_memory_maps(local_store)) == 50
    Path(local_store.url, get_digest_path(LARGE_DIGEST)).unlink()
    assert all(array[-1] == 2_999_999 for array in arrays)
    arrays.clear()
    assert list_memory_maps(local_store) == []


def test_a_file_larger_than_memory_can_be_mapped(tmp_path):
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    with (tmp_path / "sparse").open("w+b") as file:
        os.truncate(file.fileno(), size)
        pages = memory_map.map_file(file, size)
    pages[-1] = 7
    assert (len(pages), pages[0], pages[-1]) == (size, 0, 7)


def test_a_file_that_cannot_be_mapped_is_read(local_store, monkeypatch):
    monkeypatch.setattr("registry.store.store.map_file", lambda *_: None)
    assert encode_arrays(decode_arrays(local_store.get_buffer(LARGE_DIGEST))) == encode_arrays(LARGE_ARRAYS)
    flip_a_bit(local_store)
    with pytest.raises(CheckError, match="has been changed"):
        local_store.get_buffer(LARGE_DIGEST)


def test_a_large_file_that_was_checked_is_hashed_again_only_by_a_check_or_after_a_change(
    local_store, monkeypatch
):
    hash_calls, digest_of = [], verified_files.hash_chunks
    monkeypatch.setattr(
        verified_files, "hash_chunks", lambda chunks: hash_calls.append(1) or digest_of(chunks)
    )
    (
        local_store.verify_files([LARGE_DIGEST]),
        local_store.get_buffer(LARGE_DIGEST),
        local_store.get_buffer(LARGE_DIGEST),
    )
    assert len(hash_calls) == 1
    local_store.verify_files([LARGE_DIGEST])
    assert len(hash_calls) == 2
    flip_a_bit(local_store)
    with pytest.raises(CheckError, match="has been changed"):
        local_store.get_buffer(LARGE_DIGEST)


def test_repairing_the_cache_leaves_mapped_arrays_readable(tmp_path, monkeypatch):
    monkeypatch.setenv("SEALBOOK_CACHE", str(tmp_path))
    store = Store(f"memory://{tmp_path}")
    store.put(encode_arrays(LARGE_ARRAYS))
    arrays, copy = decode_arrays(store.get_buffer(LARGE_DIGEST)), tmp_path / "store" / LARGE_DIGEST
    with copy.open("ab", buffering=0) as file:
        file.write(b"damage")
        assert store.get_buffer(LARGE_DIGEST) == encode_arrays(LARGE_ARRAYS)
        assert os.fstat(file.fileno()).st_ino != copy.stat().st_ino
    assert encode_arrays(arrays) == encode_arrays(LARGE_ARRAYS)
    store.volume.remove(get_digest_path(LARGE_DIGEST))


def test_checking_files_counts_their_bytes(local_store, active_tasks, monkeypatch):
    tasks, digest_of = [], verified_files.hash_chunks
    monkeypatch.setattr(verified_files, "hash_chunks", lambda c: tasks.extend(active_tasks) or digest_of(c))
    local_store.verify_files([LARGE_DIGEST, "0" * 64, "no hash"])
    assert [(task.completed, task.total) for task in tasks] == [(len(encode_arrays(LARGE_ARRAYS)),) * 2]
