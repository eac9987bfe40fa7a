"""Decides from the ledger which model checkpoint files are still needed.

The command `sealbook gc --weights` records a waiver, which states that one study no longer needs a file.
Several studies can refer to the same file, so it is deleted only when all of them have waived it. A study
that is amended after its waiver needs its files again.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class CheckpointReference:
    """A record that `study` uses a checkpoint file, because one of its jobs stored that file.

    Attributes:
        listed_event: The ID of the ledger event that added the job to a version of the study.
        stored_event: The ID of the ledger event in which the job stored the file.
    """

    study: str
    listed_event: int
    stored_event: int


@dataclass(frozen=True)
class CheckpointRetention:
    """Which studies use each checkpoint file, and which have waived it (declared that it may be deleted)."""

    references: Mapping[str, Sequence[CheckpointReference]]  # by hash
    waivers: Mapping[str, Mapping[str, int]]  # by hash and study: the last event that waived the file
    non_checkpoint_digests: Collection[str]  # the files that rows other than checkpoints name

    def list_study_checkpoints(self, study: str) -> set[str]:
        """Return the hashes of the checkpoints of `study`, including those released for deletion."""
        return {
            digest
            for digest, references in self.references.items()
            if any(reference.study == study for reference in references)
        }

    def list_retaining_studies(self, digest: str) -> set[str]:
        """Return the names of the studies that still need the checkpoint file with the hash `digest`.

        Those are the studies that use the file and have no valid declaration that it may be deleted.
        """
        return {
            reference.study
            for reference in self.references.get(digest, ())
            if not self._is_declared_deletable(digest, reference)
        }

    def find_deletable_checkpoints(self) -> dict[str, str]:
        """Return the checkpoint files that are allowed to be missing, because studies waived them.

        A study waives a file by declaring that it may be deleted. The waiver remains valid if a later study
        reuses the job that stored the file, but not if a later job stores the same bytes again.

        Returns:
            The name of the study that waived each checkpoint most recently, by the checkpoint's hash.
        """
        studies_by_digest = {}
        for digest, waivers in self.waivers.items():
            study, event = max(waivers.items(), key=lambda waiver: waiver[1])
            if digest not in self.non_checkpoint_digests and all(
                reference.stored_event < event < reference.listed_event
                or self._is_declared_deletable(digest, reference)
                for reference in self.references.get(digest, ())
            ):
                studies_by_digest[digest] = study
        return studies_by_digest

    def _is_declared_deletable(self, digest: str, reference: CheckpointReference) -> bool:
        return self.waivers.get(digest, {}).get(reference.study, 0) > max(
            reference.listed_event, reference.stored_event
        )
