"""`gc` on Postgres and S3."""

from unittest import mock

from registry.store import deletion_locks, holders, inventory, pins
from tests.registry import toy
from tests.registry.maintenance.gc.scenarios import OTHER_HOST_HOLDER, OUTPUT_DIGEST, create_failed_study


def test_gc_deletes_orphans_from_a_bucket_and_keeps_pinned_files(remote_lab, inline_jobs, monkeypatch):
    create_failed_study(remote_lab)
    remote_lab.ok(
        "run", toy.write_one_stage(remote_lab, 'job.checkpoint("last", {"w": np.arange(3)})', name="two")
    )
    (weights,) = remote_lab.column("SELECT sha256 FROM checkpoints")
    with remote_lab.open_registry() as registry, mock.patch.dict("os.environ", remote_lab.env):
        volume = registry.store.volume
        volume.write("ab/notes", [b"mine"])
        before = inventory.build_store_file_inventory(volume).file_sizes.keys()

        monkeypatch.setattr(pins, "MAX_REMOTE_PINS", 1)
        with holders.use_attempt_holder(99):
            pinned_digests = {registry.store.put(bytes([n])) for n in range(4)}
        assert len(registry.store.pins.list_pins("attempt-99")) == 2
        assert "There is nothing to remove.\nKept 5 files" in remote_lab.ok("gc")
        registry.store.pins.remove_pins("attempt-99", registry.store.pins.list_pins("attempt-99"))

        volume.write(f"pins/{OTHER_HOST_HOLDER}/1-{min(pinned_digests)[:16]}", [])
        with mock.patch.object(deletion_locks, "LOCK_VALID_SECONDS", -1):
            assert "too slowly" in remote_lab.call("gc").text
        assert "Removed 5 files" in remote_lab.ok("gc", "--weights", "two")
        assert inventory.build_store_file_inventory(volume).file_sizes.keys() == before - {
            OUTPUT_DIGEST,
            weights,
        } | {min(pinned_digests)}
        assert volume.read("ab/notes") == b"mine"
        assert not deletion_locks.list_deletion_locks(volume)
    assert "given up" in remote_lab.ok("audit")
