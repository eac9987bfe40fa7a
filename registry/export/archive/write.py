"""Export of a registry to an archive file."""

import json
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import IO

from sqlalchemy import Connection

from registry import progress
from registry.db import integrity, ledger, schema
from registry.db.engine import revisions
from registry.db.reporting.text_cells import get_file_names
from registry.db.storage.files import get_file_hashes_in_column
from registry.db.storage.weights import load_checkpoint_retention
from registry.disks import path_exists
from registry.errors import CheckError, InputError
from registry.export.archive.contents import (
    TABLES_BY_MEMBER,
    ArchiveSummary,
    batch_rows,
    map_digests_to_archive_parts,
)
from registry.export.destination import write_output_file_atomically
from registry.export.secret_check import SecretCheck
from registry.formats.archive import CONTENTS_MEMBER, FILES_PREFIX, FORMAT_VERSION, ArchiveContents
from registry.handle import Registry
from registry.integrity.hash_chain import find_ledger_problems
from registry.seal import rollback_recovery
from registry.store.atomic_write import sync_path
from registry.store.tombstones import DeletedCheckpointError, OmittedFileError


def export_archive(registry: Registry, path: Path, omitted_parts: Collection[str]) -> ArchiveSummary:
    """Write a consistent snapshot of `registry` to the archive `path`, and return its summary.

    Jobs may keep running during the export.

    Args:
        omitted_parts: The categories of stored files to leave out: "weights", "data" or both.

    Raises:
        InputError: `path` exists or cannot be written.
        CheckError: The registry is damaged.
        RefusedError: The registry contains a secret, such as an API key.
    """
    # An opening that a rollback removed from the database would be missing from the archive too.
    rollback_recovery.require_no_rollback(registry, "nothing was exported")
    try:
        if path_exists(path):
            raise InputError(f"{path} exists already, and is kept. Choose another name, or remove it first.")
        with write_output_file_atomically(path) as partial_path:
            with zipfile.ZipFile(partial_path, "w") as archive:
                summary = _write_members(archive, registry, omitted_parts)
            sync_path(partial_path)
        sync_path(path.parent)
        return summary
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _write_members(
    archive: zipfile.ZipFile, registry: Registry, omitted_parts: Collection[str]
) -> ArchiveSummary:
    store, secret_check = registry.store, SecretCheck(registry)
    with registry.db.read() as connection:
        if problems := find_ledger_problems(connection):
            raise _build_corrupt_registry_error(problems[0].message)
        head = ledger.get_ledger_head(connection)
        files = map_digests_to_archive_parts(connection)
        job_file_digests = get_file_hashes_in_column(connection, schema.saved_file.c.sha256)
        deleted_checkpoints = load_checkpoint_retention(connection).find_deletable_checkpoints()
        file_names = get_file_names(connection)
        secret_check.scan_database_cells(connection)
        _add_tables(archive, connection)

    omitted = {digest: part for digest, part in files.items() if part and part in omitted_parts}
    included = {digest: part for digest, part in files.items() if digest not in omitted}
    with progress.track_task("Exporting stored files", store.get_total_size(included)) as task:
        for digest, part in included.items():
            # Weights, and most files that jobs save (models, figures), are incompressible.
            compressed = part != "weights" and digest not in job_file_digests
            try:
                chunks = secret_check.scan_stored_file(
                    digest, file_names.get(digest), store.fetch_chunks(digest)
                )
                _add_file(archive, digest, task.track_chunks(chunks), compressed=compressed)
            except CheckError as error:
                is_deleted_checkpoint = digest in deleted_checkpoints and isinstance(
                    error, DeletedCheckpointError
                )
                if not (part and (is_deleted_checkpoint or isinstance(error, OmittedFileError))):
                    raise _build_corrupt_registry_error(str(error)) from None
                omitted[digest] = part
    secret_check.require_no_secrets("nothing was exported")

    contents = ArchiveContents(FORMAT_VERSION, revisions.get_latest_revision(), head.sha256, sorted(omitted))
    with _open_member(archive, CONTENTS_MEMBER) as member:
        member.write(json.dumps(asdict(contents), indent=1).encode())
    return ArchiveSummary(head.sha256, head.id, len(files) - len(omitted), Counter(omitted.values()))


def _add_tables(archive: zipfile.ZipFile, connection: Connection) -> None:
    with progress.track_task("Exporting rows", unit="rows") as task:
        for name, table in TABLES_BY_MEMBER.items():
            with _open_member(archive, name) as member:
                member.write(json.dumps(table.columns.keys()).encode() + b"\n")
                for batch in batch_rows(integrity.stream_table_rows(connection, table)):
                    member.write("\n".join(map(json.dumps, batch)).encode() + b"\n")
                    task.advance(len(batch))


def _add_file(archive: zipfile.ZipFile, digest: str, chunks: Iterator[bytes], *, compressed: bool) -> None:
    # Read before creating the member, so that an absent file raises and leaves no empty member.
    first_chunk = next(chunks, b"")
    with _open_member(archive, FILES_PREFIX + digest, compressed=compressed) as member:
        member.writelines(chain([first_chunk], chunks))


def _open_member(archive: zipfile.ZipFile, name: str, *, compressed: bool = True) -> IO[bytes]:
    info = zipfile.ZipInfo(name)  # No timestamp, so that the same registry always gives the same bytes.
    info.compress_type = zipfile.ZIP_DEFLATED if compressed else zipfile.ZIP_STORED
    return archive.open(info, "w", force_zip64=True)


def _build_corrupt_registry_error(description: str) -> CheckError:
    return CheckError(
        f"the registry is damaged, so nothing was exported: {description.rstrip('.')}.\n"
        "`sealbook audit` lists all the damage."
    )
