"""Tracking the files that a repair must restore, and storing candidate contents that have the right hash."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from registry import progress
from registry.db.storage.file_provenance import find_versions_containing_jobs
from registry.db.storage.files import FileUse, get_stored_file_kinds, iter_file_uses
from registry.db.studies.versions import list_version_ids
from registry.errors import CheckError
from registry.formats.archive import PART_BY_OPTIONAL_KIND
from registry.handle import Registry
from registry.integrity.stored_files import find_deleted_checkpoints
from registry.store.chunks import iter_file_chunks, verify_chunks
from registry.store.store import DIGEST_PATTERN, get_digest_path
from registry.store.tombstones import OmittedFileError


class ContentMismatchError(CheckError):
    """Candidate contents for a file have the wrong hash, or could not be read."""


@dataclass
class MissingFile:
    """A stored file that is missing or damaged, with the records that use it and its repair status.

    Attributes:
        restored_from: A description of where the right contents were found, or None if they were not.
        obstacles: The reasons why the methods tried so far could not restore the file.
    """

    sha256: str
    content_kinds: set[str]
    uses: list[FileUse]
    state: str  # missing, changed, left out or given up
    is_required: bool  # if False, an archive omitted it, and it is restored only from a `--from` copy
    version_ids: list[int]  # the versions that use the file, newest first
    restored_from: str | None = None
    would_try: str | None = None  # in a dry run, the method that a real repair would try
    obstacles: list[str] = field(default_factory=list)

    @property
    def description(self) -> str:
        """A phrase that identifies the file in messages."""
        return self.uses[0].description if self.uses else f"a file of {min(self.content_kinds)}"

    @property
    def job_ids(self) -> set[int]:
        """The IDs of the jobs that use the file."""
        return {job_id for use in self.uses for job_id in use.jobs}


class RepairTracker:
    """The missing and damaged files of a store, and the progress of restoring them."""

    def __init__(
        self, registry: Registry, study: str | None, weights_study: str | None, *, dry_run: bool
    ) -> None:
        """Verify the files in the store of `registry`, and collect those that are missing or damaged.

        Args:
            study: The only study whose files are checked, or None for all.
            weights_study: A study whose checkpoints are to be restored even if `gc` deleted them on purpose
                or an imported archive omitted them, or None.
        """
        self.registry, self.is_dry_run = registry, dry_run
        uses: dict[str, list[FileUse]] = defaultdict(list)
        with registry.db.read() as connection:
            kinds_by_digest = get_stored_file_kinds(connection)
            for use in iter_file_uses(connection, list_version_ids(connection, None)):
                uses[use.sha256].append(use)
            study_uses, weights_uses = (
                list(iter_file_uses(connection, list_version_ids(connection, name))) if name else []
                for name in (study, weights_study)
            )
        requested_weights = {use.sha256 for use in weights_uses if use.holds == "weights"}
        scope = {use.sha256 for use in (*study_uses, *weights_uses)} if study else set(kinds_by_digest)
        errors = registry.store.verify_files(sorted(scope))
        self.checked_count, self.missing_files = len(scope), dict[str, MissingFile]()
        # This is read last, since `gc` may have given weights up meanwhile.
        with registry.db.read() as connection:
            deleted_digests = find_deleted_checkpoints(connection, registry.store, errors)
            for digest, error in sorted(
                errors.items(), key=lambda item: [use.description for use in uses[item[0]]]
            ):
                state = self._classify_file(digest, error, kinds_by_digest[digest], digest in deleted_digests)
                is_required = state in ("missing", "changed") or digest in requested_weights
                if is_required or state == "left out":
                    versions = find_versions_containing_jobs(
                        connection, {job_id for use in uses[digest] for job_id in use.jobs}
                    )
                    newest_first = sorted(versions.union(*(use.versions for use in uses[digest])))[::-1]
                    self.missing_files[digest] = MissingFile(
                        digest, kinds_by_digest[digest], uses[digest], state, is_required, newest_first
                    )

    def list_unrestored_files(self, *content_kinds: str) -> list[MissingFile]:
        """Return the files that the repair must restore and has not restored yet.

        Args:
            content_kinds: If any are passed, such as "source" or "data", only files of those kinds are
                returned.
        """
        return [
            file
            for file in self.missing_files.values()
            if file.is_required
            and self.is_missing(file.sha256)
            and (not content_kinds or file.content_kinds.intersection(content_kinds))
        ]

    def iter_unrestored_files_by_version(
        self, *content_kinds: str
    ) -> Iterator[tuple[int, list[MissingFile]]]:
        """Yield the ID of each study version, newest first, with its files that still need to be restored.

        Each list is computed just before it is yielded, so it omits files that the caller has restored
        meanwhile.

        Args:
            content_kinds: If any are passed, such as "source" or "data", only files of those kinds are
                included.
        """
        for version_id in sorted(
            {
                version_id
                for file in self.list_unrestored_files(*content_kinds)
                for version_id in file.version_ids
            },
            reverse=True,
        ):
            if missing_files := [
                file for file in self.list_unrestored_files(*content_kinds) if version_id in file.version_ids
            ]:
                yield version_id, missing_files

    def is_missing(self, digest: str) -> bool:
        """Return whether the file `digest` was missing or damaged and is not restored yet."""
        return digest in self.missing_files and self.missing_files[digest].restored_from is None

    def try_restore_file(self, digest: str, chunks: Iterable[bytes], origin: str) -> bool:
        """Store `chunks` as the missing file whose hash is `digest`, if they have that hash.

        A dry run verifies the hash but stores nothing.

        Args:
            origin: A description of where `chunks` came from, for the report.

        Returns:
            Whether the file was missing and `chunks` have its hash.
        """
        if not self.is_missing(digest):
            return False
        try:
            with progress.track_task(f"Restoring {self.missing_files[digest].description}") as task:
                verified = verify_chunks(task.track_chunks(chunks), digest, ContentMismatchError)
                if self.is_dry_run:
                    deque(verified, maxlen=0)
                else:
                    self.registry.store.put_chunks(digest, verified)
        except ContentMismatchError:
            return False
        self.missing_files[digest].restored_from = origin
        return True

    def clarify_missing_file_error(self, message: str) -> str:
        """Return a clearer version of a data loader's or job's error `message`, if a lost file caused it.

        If `message` contains the hash of a file that has not been restored, the result says that the code
        needs that file. Otherwise `message` is returned unchanged.
        """
        needed = (file for file in self.list_unrestored_files() if file.sha256 in message)
        return f"it needs {file.description}, which is lost too." if (file := next(needed, None)) else message

    def _classify_file(
        self, digest: str, error: CheckError, content_kinds: Collection[str], is_deleted_checkpoint: bool
    ) -> str:
        if (
            DIGEST_PATTERN.fullmatch(digest)
            and self.registry.store.volume.get_size(get_digest_path(digest)) is not None
        ):
            return "changed"
        if is_deleted_checkpoint:
            return "given up"
        return (
            "left out"
            if isinstance(error, OmittedFileError) and set(content_kinds) <= PART_BY_OPTIONAL_KIND.keys()
            else "missing"
        )


def read_candidate_chunks(path: Path) -> Iterator[bytes]:
    """Yield the contents of `path` in chunks, for `RepairTracker.try_restore_file`.

    Raises:
        ContentMismatchError: The file cannot be read.
    """
    try:
        with path.open("rb") as file:
            yield from iter_file_chunks(file)
    except OSError:
        raise ContentMismatchError from None
