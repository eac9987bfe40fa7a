"""Queries for the stored copies of the source code of stages and data loaders."""

from dataclasses import dataclass

from sqlalchemy import Connection, func, select, union

from registry.db.schema import kept_file, source_file


@dataclass(frozen=True)
class SourceFile:
    """A row of `source_file`: the path and hash of one stored source file of a stage or a data loader."""

    source_sha256: str  # the combined hash of all source files of that stage or loader
    path: str
    sha256: str


def get_source_file_hashes(connection: Connection, source_sha256: str) -> dict[str, str]:
    """Return the hash of each stored source file of one stage or data loader, by path.

    Args:
        source_sha256: The combined hash of all the source files of that stage or loader.
    """
    query = select(source_file.c.path, source_file.c.sha256).where(
        source_file.c.source_sha256 == source_sha256
    )
    return {row.path: row.sha256 for row in connection.execute(query.order_by(source_file.c.path))}


def get_registered_source_hashes(connection: Connection) -> set[str]:
    """Return the combined hash of the source files of each stage and data loader in the registry."""
    return set(connection.scalars(select(source_file.c.source_sha256).distinct()))


def list_source_paths(connection: Connection) -> list[str]:
    """Return the distinct paths of the stored source files of all stages and data loaders."""
    return list(connection.scalars(select(source_file.c.path).distinct()))


def find_source_files_by_prefix(connection: Connection, prefix: str) -> list[str]:
    """Return the content hashes that start with `prefix`, among the stored copies of the user's files.

    The search covers the source files of stages and data loaders, and the project files that jobs read.
    """
    hashes = (table.c.sha256 for table in (source_file, kept_file))
    queries = (select(digest).where(func.substr(digest, 1, len(prefix)) == prefix) for digest in hashes)
    return list(connection.scalars(union(*queries)))
