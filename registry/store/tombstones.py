"""Tombstones: marker files that record why a file is intentionally absent from the store."""

from collections.abc import Iterable
from functools import cached_property

from registry.errors import CheckError
from registry.store.volume import Volume

REPAIR_HINT = "Run `sealbook repair`."


class OmittedFileError(CheckError):
    """A file is missing from the store because the registry was imported from an archive that omitted it."""


class DeletedCheckpointError(CheckError):
    """A model checkpoint is missing from the store, which has a record that `gc --weights` deleted it.

    That record may be out of date, since the checkpoint may have been restored and then lost. The caller must
    consult the ledger to know whether the checkpoint is expected to be missing.
    """


class Tombstones:
    """The marker files (tombstones) that record why files are intentionally absent from a store.

    Those under `left-out/` are for files that an imported archive omitted. Those under `given-up/` are for
    deleted model checkpoints.
    """

    def __init__(self, volume: Volume) -> None:
        self._volume = volume

    @cached_property
    def omitted_digests(self) -> set[str]:
        """The digests of the files that an imported archive omitted and that have not been stored since."""
        return self._volume.list_names("left-out")

    def record_omitted_files(self, digests: Iterable[str]) -> None:
        """Record that an imported archive omitted the files whose hashes are `digests`."""
        for digest in digests:
            self._volume.write(f"left-out/{digest}", [])
            self.omitted_digests.add(digest)

    def record_deleted_checkpoint(self, digest: str, study: str) -> None:
        """Write a marker file recording that `sealbook gc --weights` deleted a model checkpoint.

        Args:
            digest: The checkpoint's SHA-256.
            study: The name of the study that the checkpoint belongs to.
        """
        self._volume.write(f"given-up/{digest}", [study.encode()])

    def clear_omission_record(self, digest: str) -> None:
        """Remove any record that an imported archive omitted the file whose hash is `digest`.

        Call this after the file has been stored.
        """
        if digest in self.omitted_digests:
            self._volume.remove(f"left-out/{digest}")
            self.omitted_digests.discard(digest)

    def build_missing_error(self, digest: str) -> CheckError:
        """Return an error that explains why the file whose SHA-256 is `digest` is not in the store.

        The error says that the file is a deleted model checkpoint, that an imported archive omitted it, or,
        if neither is recorded, that it is missing.
        """
        if study := self._volume.read(f"given-up/{digest}"):
            return DeletedCheckpointError(
                f"stored file {digest} {describe_deleted_checkpoint(study.decode(errors='replace'))}"
            )
        if digest in self.omitted_digests:
            return OmittedFileError(
                f"stored file {digest} was left out of the archive that this registry came from.\n"
                "Run its study with the data to restore a split, or `sealbook repair --from` a full archive."
            )
        return CheckError(f"stored file {digest} is missing from {self._volume.url}. {REPAIR_HINT}")


def describe_deleted_checkpoint(study: str) -> str:
    """Return text saying that a model checkpoint of `study` was deleted, and which command restores it.

    The text starts with "was", so the caller must put the checkpoint's name before it.
    """
    return (
        f"was given up by `sealbook gc --weights {study}`.\n"
        f"`sealbook repair --weights {study}` brings the weights back."
    )
