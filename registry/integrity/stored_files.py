"""Verifies that the stored files of study versions still match their recorded hashes."""

from collections import Counter, defaultdict
from collections.abc import Collection

from sqlalchemy import Connection

from registry.db.storage.files import FileUse, iter_file_uses
from registry.db.storage.weights import load_checkpoint_retention
from registry.display import describe_omitted_files
from registry.errors import CheckError
from registry.formats.archive import PART_BY_OPTIONAL_KIND
from registry.integrity.checks import Check, Problem
from registry.store.store import Store, get_digest_path
from registry.store.tombstones import REPAIR_HINT, DeletedCheckpointError, OmittedFileError


def check_stored_files(
    connection: Connection, store: Store, version_ids: Collection[int], *, report_deleted: bool = True
) -> tuple[Check, set[str]]:
    """Verify the hash of every file in `store` that the study versions `version_ids` use.

    A checkpoint that the user deleted with `sealbook gc --weights` does not count as damage.

    Args:
        report_deleted: Whether to list such checkpoints in the result's `skipped` text.

    Returns:
        The result of the check, and the hashes of the files that could not be read.
    """
    uses: dict[str, list[FileUse]] = defaultdict(list)
    for use in iter_file_uses(connection, version_ids):
        uses[use.sha256].append(use)
    errors = store.verify_files(uses)
    check = Check("Stored files", "files", len(uses) - len(errors))
    omitted_counts: Counter[str] = Counter()
    deleted_checkpoints = find_deleted_checkpoints(connection, store, errors)
    for digest, error in errors.items():
        file_uses = uses[digest]
        if digest in deleted_checkpoints:
            continue
        if isinstance(error, OmittedFileError) and all(
            use.holds in PART_BY_OPTIONAL_KIND for use in file_uses
        ):
            omitted_counts[PART_BY_OPTIONAL_KIND[file_uses[0].holds]] += 1
            continue
        jobs = frozenset(job for use in file_uses for job in use.jobs)
        versions = frozenset(version for use in file_uses for version in use.versions)
        message = f"{file_uses[0].description}: {_describe_file_error(store, digest, error)}"
        check.problems.append(Problem(message, jobs=jobs, versions=versions))
    skipped = (
        [f"{describe_omitted_files(omitted_counts)}, left out of the imported archive"]
        if omitted_counts
        else []
    )
    for study, count in sorted(Counter(deleted_checkpoints.values()).items()) if report_deleted else ():
        skipped.append(f"{describe_omitted_files({'weights': count})}, given up by `gc --weights {study}`")
    check.skipped = "; ".join(skipped) or None
    return check, set(errors)


def find_deleted_checkpoints(
    connection: Connection, store: Store, digests: Collection[str]
) -> dict[str, str]:
    """Return the checkpoints among the file hashes `digests` that `sealbook gc --weights` deleted.

    A checkpoint that is still present in `store` is not included.

    Returns:
        A map from each checkpoint's hash to the name of the study for which it was deleted.
    """
    deleted_by = load_checkpoint_retention(connection).find_deletable_checkpoints() if digests else {}
    return {
        digest: deleted_by[digest]
        for digest in digests
        if digest in deleted_by and store.volume.get_size(get_digest_path(digest)) is None
    }


def _describe_file_error(store: Store, digest: str, error: CheckError) -> str:
    if isinstance(error, DeletedCheckpointError):
        cause = f"is missing from {store.url}, and the ledger does not record the deletion of this copy"
        return f"stored file {digest} {cause}. {REPAIR_HINT}"
    return str(error)
