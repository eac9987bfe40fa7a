"""Verification of an archive before it is imported.

An archive is untrusted input: none of its code is executed, and its member names are never used as paths to
extract to.
"""

import io
import json
import re
import shutil
import stat
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from sqlalchemy import Connection, Table

from registry import progress
from registry.db import ledger, schema
from registry.db.engine import bulk, catalog, revisions
from registry.db.engine.database import Database
from registry.db.engine.location import resolve_database_location
from registry.db.identity import list_registry_ids
from registry.db.outputs.rows import stream_file_listings
from registry.db.studies.sources import list_source_paths
from registry.errors import CheckError, InputError, RefusedError
from registry.export.archive.contents import TABLES_BY_MEMBER, ArchiveSummary, map_digests_to_archive_parts
from registry.formats.archive import CONTENTS_MEMBER, FILES_PREFIX, FORMAT_VERSION, ArchiveContents
from registry.integrity.hash_chain import find_ledger_problems
from registry.store.chunks import hash_chunks, iter_file_chunks
from registry.store.file_listing import FileListing
from registry.store.staging import create_temporary_directory
from registry.store.store import DIGEST_PATTERN

MAX_LINE_BYTES = 256_000_000
_BATCH_BYTES = 1 << 18


@dataclass(frozen=True)
class VerifiedArchive:
    """An open archive whose ledger, rows and files have been checked against each other."""

    zip_file: zipfile.ZipFile
    database: Database  # a temporary copy of the tables
    file_digests: list[str]
    omitted_digests: list[str]
    summary: ArchiveSummary


@contextmanager
def open_verified_archive(path: Path) -> Iterator[VerifiedArchive]:
    """Open the archive at `path`, check that its ledger, rows and files agree, and yield it.

    Raises:
        InputError: The file is unreadable, is not an archive, comes from a newer release, or needs more
            temporary disk space than is free.
        RefusedError: The archive contains a link, or a path that leads outside it.
        CheckError: The archive is damaged.
    """
    with ExitStack() as stack:
        staging_directory = stack.enter_context(create_temporary_directory())
        staging = stack.enter_context(closing(Database(resolve_database_location(staging_directory))))
        try:
            source = stack.enter_context(path.open("rb"))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        if source.read(2) != b"PK":
            raise InputError(f"{path} is not a Sealbook archive. `sealbook export -o FILE` writes one.")
        try:
            archive = _verify_archive(stack.enter_context(zipfile.ZipFile(source)), path, staging)
        except (InputError, RefusedError):
            raise
        except Exception as error:  # zipfile, its codecs, json and the driver raise unrelated types
            raise CheckError(
                f"{path} is damaged, so nothing was imported: {str(error).rstrip('.'):.300}.\n"
                "Get another copy, or export it again."
            ) from None
        yield archive


def sum_file_sizes(archive: zipfile.ZipFile, digests: Iterable[str]) -> int:
    """Return the total uncompressed size in bytes of the files in `archive` whose hashes are `digests`."""
    return sum(archive.getinfo(FILES_PREFIX + digest).file_size for digest in digests)


def _verify_archive(archive: zipfile.ZipFile, path: Path, staging: Database) -> VerifiedArchive:
    for info in archive.infolist():
        _require_safe_member_path(path, info.filename, is_link=stat.S_ISLNK(info.external_attr >> 16))
    contents = _read_archive_contents(archive, path)
    tables, present = _classify_members(archive)
    if (size := sum(info.file_size for info in tables)) > shutil.disk_usage(tempfile.gettempdir()).free:
        raise InputError(
            f"Checking {path} needs {size:,} bytes free in {tempfile.gettempdir()}.\n"
            "Set TMPDIR to a directory on a larger disk."
        )

    with staging.write() as connection:
        catalog.create_tables_without_triggers(connection)
        with progress.track_task("Reading the archive's rows", size) as task:
            for info in tables:
                with archive.open(info) as member:
                    for columns in _read_column_batches(member, TABLES_BY_MEMBER[info.filename], task):
                        bulk.insert_columns(connection, TABLES_BY_MEMBER[info.filename], columns)
        event_count = _verify_archive_rows(connection, path, contents)
        referenced = map_digests_to_archive_parts(connection)

    absent = {digest: part for digest, part in referenced.items() if digest not in present}
    omitted = {digest: part for digest in contents.left_out if (part := absent.get(digest))}
    if missing := absent.keys() - omitted.keys():
        raise CheckError(f"the stored file {min(missing)} is missing")
    if unreferenced := present - referenced.keys():
        raise CheckError(f"no row names the file {min(unreferenced)}")
    with progress.track_task("Checking the archive's files", sum_file_sizes(archive, present)) as task:
        for digest in sorted(present):
            with archive.open(FILES_PREFIX + digest) as member:
                if hash_chunks(task.track_chunks(iter_file_chunks(member))) != digest:
                    raise CheckError(f"the stored file {digest} has been changed")
    summary = ArchiveSummary(contents.head, event_count, len(present), Counter(omitted.values()))
    return VerifiedArchive(archive, staging, sorted(present), sorted(omitted), summary)


def _require_safe_member_path(path: Path, name: str, *, is_link: bool = False) -> None:
    """Raise `RefusedError` if an archive's entry is a symlink, or has a path that leads outside the archive.

    Args:
        path: The archive file, which the error message names.
        name: The entry's path inside the archive.
        is_link: Whether the entry is a symlink.
    """
    member_path = PurePosixPath(name.replace("\\", "/"))
    if is_link or member_path.is_absolute() or any(part.startswith("..") for part in member_path.parts):
        description = "the link" if is_link else "the path"
        raise RefusedError(
            f"{path} holds {description} {name!r:.200}, which leads outside it. Nothing was imported."
        )


def _read_archive_contents(archive: zipfile.ZipFile, path: Path) -> ArchiveContents:
    if CONTENTS_MEMBER not in archive.namelist():
        raise InputError(f"{path} is not a Sealbook archive: it has no {CONTENTS_MEMBER}.")
    with archive.open(CONTENTS_MEMBER) as member:
        fields = dict(json.loads(member.read(MAX_LINE_BYTES)))
    format_number, revision = fields.get("format"), fields.get("schema")
    if not (isinstance(format_number, int) and isinstance(revision, str)):
        raise CheckError(f"{CONTENTS_MEMBER} names no format and schema")
    if format_number > FORMAT_VERSION or revision not in revisions.list_known_revisions():
        raise InputError(
            f"{path} was written by a newer Sealbook (format {format_number}, schema {revision:.20}; "
            f"this one reads up to format {FORMAT_VERSION}, schema {revisions.get_latest_revision()}).\n"
            "Install the newer release."
        )
    return ArchiveContents(**fields)


def _classify_members(archive: zipfile.ZipFile) -> tuple[list[zipfile.ZipInfo], set[str]]:
    """Return the members of `archive` that hold database tables, and the hashes of its stored files.

    Raises:
        CheckError: A member is duplicated or unknown.
    """
    tables, file_digests, seen_names = [], set(), set()
    for info in archive.infolist():
        name = info.filename
        if name in seen_names:
            raise CheckError(f"it holds {name!r} twice")
        seen_names.add(name)
        if name in TABLES_BY_MEMBER:
            tables.append(info)
        elif name.startswith(FILES_PREFIX) and DIGEST_PATTERN.fullmatch(
            digest := name.removeprefix(FILES_PREFIX)
        ):
            file_digests.add(digest)
        elif name != CONTENTS_MEMBER and not info.is_dir():
            raise CheckError(f"it holds {name!r}, which is no part of a registry")
    return tables, file_digests


def _read_column_batches(member: IO[bytes], table: Table, task: progress.Task) -> Iterator[bulk.Columns]:
    """Parse a database table's rows from an archive, and yield them in batches, each as a list of columns.

    Args:
        member: The archive's file for `table`, in JSON Lines format. Its first line holds the column names.
        task: The progress counter, which is advanced by the number of bytes read.

    Raises:
        CheckError: A column is unknown, a row has the wrong length, or a value has the wrong type.
    """
    column_types = schema.get_column_types(table)
    # The `readline` of a ZIP member is slow when it has a size limit, so read through a buffer.
    lines = iter(partial(io.BufferedReader(member).readline, MAX_LINE_BYTES), b"")  # type: ignore[type-var]
    names: list[str] = json.loads(next(lines, b"[]"))
    if unknown := set(names) - column_types.keys():
        raise CheckError(f"table {table.name} has no column {min(unknown)!r}")
    while batch := _read_line_batch(lines):
        rows = [json.loads(line.decode()) for line in batch]
        if set(map(type, rows)) != {list} or set(map(len, rows)) != {len(names)}:
            raise CheckError(f"table {table.name} has a row with too few or too many values")
        columns = dict(zip(names, bulk.transpose_rows(rows), strict=True))
        # SQLite would take a value of any type, and Postgres would convert it, changing its digest.
        if any(set(map(type, cells)) - {column_types[name], type(None)} for name, cells in columns.items()):
            raise CheckError(f"table {table.name} holds a value of the wrong type")
        yield [columns.get(name, [None] * len(rows)) for name in column_types]
        task.advance(sum(map(len, batch)))


def _read_line_batch(lines: Iterator[bytes]) -> list[bytes]:
    batch, size = [], 0
    for line in lines:
        batch.append(line)
        if (size := size + len(line)) >= _BATCH_BYTES:
            break
    return batch


def _verify_archive_rows(connection: Connection, path: Path, contents: ArchiveContents) -> int:
    """Verify the rows of the archive at `path`, and return the number of its ledger events.

    The checks cover the ledger's integrity, the paths of source files and job files, and the registry's ID.

    Args:
        connection: A connection to the temporary database into which the archive's tables were loaded.
        contents: The archive's metadata, which names the hash that the ledger must end with.
    """
    if problems := find_ledger_problems(connection):
        raise CheckError(problems[0].message)
    head = ledger.get_ledger_head(connection)
    if head.sha256 != contents.head:
        raise CheckError("its ledger does not end at the head that it names")
    # A forged ledger can be consistent and still hold anything, and these values are later used as paths.
    for name in list_source_paths(connection):
        _require_safe_member_path(path, name)
        if name.startswith("."):
            raise CheckError(f"{name!r} is not the path of a module")
    for rows in stream_file_listings(connection):
        FileListing.from_rows(rows).validate_paths(f"job {rows[0]['job_id']} in {path}")
    ids = list_registry_ids(connection)
    if len(ids) != 1 or not re.fullmatch("[0-9a-f]{32}", ids[0]):
        raise CheckError("it has no valid registry ID")
    return head.id
