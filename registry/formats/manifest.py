"""Defines the manifest, the JSON document that is stored when a study is frozen.

It lists the study's finished jobs, and the jobs that have yet to run on held-out data.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from registry.formats.hashing import hash_bytes, to_canonical_json


@dataclass(frozen=True)
class FrozenJob:
    """One job in the list of jobs that a freeze records. The field names are keys of the hashed JSON."""

    stage: str
    key: str  # covers the job's source and parameters
    commit: str | None  # the hash of the event that wrote all its rows; None for a held-out job


@dataclass(frozen=True)
class Manifest:
    """What a freeze records about one version of a study: its definition, data loader, splits and jobs.

    The field names are keys of the hashed JSON.
    """

    study: str
    version: int
    protocol: str  # `protocol`, `loader` and the values of `splits` are hashes
    loader: str
    splits: Mapping[str, str]
    jobs: Sequence[FrozenJob]

    @property
    def content(self) -> str:
        """This record of a freeze as JSON with sorted keys and no spaces, which is stored and hashed."""
        return to_canonical_json(asdict(self))


def hash_manifest(content: str) -> str:
    """Return the SHA-256 of `content`, the JSON document in which a freeze records a study and its jobs."""
    return hash_bytes(content.encode())
