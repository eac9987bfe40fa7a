"""A registered version of a study."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from registry.model.data import Split
from registry.model.job_graph import CodeReference, JobSpec, expand_jobs
from registry.model.source import is_built_in_function
from registry.release import RELEASE

if TYPE_CHECKING:
    from registry.model.protocol import Protocol, Stage


@dataclass(frozen=True)
class VersionName:
    """The names and numbers that identify one version of a study."""

    study: str  # as the views have it: "wine", or "wine@1" for an earlier version
    plain: str  # "wine" in both cases
    version: int
    version_id: int


@dataclass(frozen=True)
class Release:
    """The release of Sealbook that supplied the built-in code and study definitions for a study version.

    Attributes:
        number: The release's version number.
        protocols: The text of the built-in study definition files, by name.
    """

    number: str
    protocols: Mapping[str, str]  # the text of built-in protocol files, by name

    @property
    def is_installed(self) -> bool:
        """Whether this is the release that is running now."""
        return self.number == RELEASE

    def requires_stored_source(self, function: str) -> bool:
        """Return whether `function`, such as "package.module:name", must run from its stored source code.

        That is so if the function is built into Sealbook and this release is not the installed one.
        """
        return not self.is_installed and is_built_in_function(function)


@dataclass(frozen=True)
class Version:
    """A registered version of a study: its protocol, splits and code, and their hashes."""

    id: int
    study: str
    number: int
    protocol: "Protocol"
    protocol_sha256: str
    loader_sha256: str
    facts: str
    fingerprint: str
    splits: dict[str, Split]
    code: dict[str, CodeReference]
    release: Release
    changes: Mapping[str, Mapping[str, Any]]  # by the key of each job that was stale when it was registered

    def get_stale_job_file_changes(self, _: "Stage", job_key: str) -> Mapping[str, Any] | None:
        """Return the file changes that made a job stale, or None if the job was not stale.

        A finished job is stale if a file that it read had changed by the time this version was registered.

        Args:
            _: The job's stage, which is not used.
            job_key: The hash that identifies the job.
        """
        return self.changes.get(job_key)

    @property
    def label(self) -> str:
        """The study's name with the version number, such as "wine v2"."""
        return f"{self.study} v{self.number}"

    @cached_property
    def jobs(self) -> list[JobSpec]:
        """The jobs of all stages of this version, in dependency order."""
        return expand_jobs(
            self.protocol, self.code, self.splits, check_staleness=self.get_stale_job_file_changes
        )

    @property
    def source_hashes(self) -> dict[str, str]:
        """The source hash of each stage function and of the loader, by function reference."""
        loader = {self.protocol.data.load: self.loader_sha256} if self.protocol.data else {}
        return loader | {code.function: code.source_sha256 for code in self.code.values()}
