"""Queries for study versions, their data splits, and the settings that `sealbook run` stores."""

import json
from collections import defaultdict
from dataclasses import dataclass

from sqlalchemy import Connection, func, select

from registry.db import views
from registry.db.queries import build_before_event_filter, fetch_all, fetch_one, fetch_scalar, select_fields
from registry.db.schema import primary_name, registration, split, version, version_release
from registry.db.study_filters import build_all_versions_filter
from registry.model.settings import StudySettings
from registry.model.states import VersionPhase
from registry.model.version import Release, VersionName


@dataclass(frozen=True)
class VersionRow:
    """A row of `study_version`: one registered version of a study."""

    id: int
    study: str
    number: int
    question: str
    protocol: str
    protocol_sha256: str
    loader_sha256: str
    facts: str
    fingerprint: str
    amendment: str | None
    git_commit: str | None
    git_dirty: int | None


@dataclass(frozen=True)
class SplitRow:
    """A row of `split`: one data split of a study version.

    Attributes:
        n: The number of examples.
        sha256: The hash of the file that has the split's data.
        digests_sha256: The hash of the file that has a hash for each example.
        identity_columns: The names of the columns that identify an example.
    """

    version_id: int
    name: str
    held_out: bool
    n: int
    sha256: str
    digests_sha256: str
    identity_columns: str


@dataclass(frozen=True)
class StudyRow:
    """A row of the public view `studies`: one version of a study."""

    study: str
    version: int
    question: str
    protocol: str
    protocol_sha256: str
    amendment: str | None
    git_commit: str | None
    git_dirty: int | None
    freeze_sha256: str | None
    registered_at: str
    frozen_at: str | None
    opened_at: str | None

    @property
    def plain(self) -> str:
        """The study's name without an `@VERSION` suffix."""
        return self.study.partition("@")[0]

    @property
    def has_held_out_data(self) -> bool:
        """Whether the protocol declares a held-out split."""
        return bool((json.loads(self.protocol).get("data") or {}).get("held_out"))

    @property
    def phase(self) -> VersionPhase:
        """The furthest step that this version has reached: opened, frozen or registered."""
        return (
            VersionPhase.OPENED
            if self.opened_at
            else VersionPhase.FROZEN
            if self.frozen_at
            else VersionPhase.REGISTERED
        )


def list_version_names(connection: Connection) -> list[VersionName]:
    """Return the name, number and ID of every study version, ordered by study and version number."""
    named_version = views.named_version
    source = named_version.join(version, version.c.id == named_version.c.version_id)
    query = select(
        named_version.c.study, version.c.study, named_version.c.version, named_version.c.version_id
    ).select_from(source)
    return fetch_all(VersionName, connection, query.order_by(version.c.study, named_version.c.version))


def list_version_ids(connection: Connection, study: str | None) -> list[int]:
    """Return the IDs of all versions of `study`, or of every study if `study` is None."""
    query = select(version.c.id)
    return list(connection.scalars(query if study is None else query.where(version.c.study == study)))


def get_current_version_id(connection: Connection, study: str) -> int | None:
    """Return the ID of the newest version of `study`, or None if the study is not registered."""
    return fetch_scalar(int, connection, select(func.max(version.c.id)).where(version.c.study == study))


def get_version_row(connection: Connection, version_id: int) -> VersionRow:
    """Return the `study_version` row of `version_id`, which must exist."""
    return fetch_one(
        VersionRow, connection, select_fields(VersionRow, version).where(version.c.id == version_id)
    )


def get_study_row(connection: Connection, study: str) -> StudyRow:
    """Return the row of the view `studies` for `study`, a name such as "wine" or "wine@1" that must exist."""
    query = select_fields(StudyRow, views.studies).where(views.studies.c.study == study)
    return fetch_one(StudyRow, connection, query)


def list_study_rows(connection: Connection, study: str | None = None) -> list[StudyRow]:
    """Return the rows of the view `studies` for all versions of `study` (None for all), sorted by name."""
    query = select_fields(StudyRow, views.studies).where(build_all_versions_filter(views.studies, study))
    return fetch_all(StudyRow, connection, query.order_by(views.studies.c.study))


def find_recorded_sealbook_release(connection: Connection, version_id: int) -> Release | None:
    """Return the Sealbook release that was recorded for the study version `version_id`.

    Return None if the study version was registered by Sealbook 0.1.0, which recorded no release.
    """
    query = select(version_release.c.number, version_release.c.protocols)
    row = connection.execute(query.where(version_release.c.version_id == version_id)).first()
    return None if row is None else Release(row.number, json.loads(row.protocols))


def get_study_settings(connection: Connection, study: str) -> StudySettings | None:
    """Return the newest settings stored for `study`, or None if there are none."""
    query = select(registration.c.recalled).where(registration.c.study == study)
    settings_json = connection.scalar(query.order_by(registration.c.event.desc()).limit(1))
    return StudySettings.from_json(settings_json) if settings_json else None


def list_primary_result_names(connection: Connection, version_id: int) -> list[str]:
    """Return the names of the results that study version `version_id` declares as main outcomes."""
    query = select(primary_name.c.name).where(primary_name.c.version_id == version_id)
    return list(connection.scalars(query.order_by(primary_name.c.seq)))


def get_version_splits(connection: Connection, version_id: int) -> dict[str, SplitRow]:
    """Return the splits of version `version_id`, by name, in the order registered."""
    query = select_fields(SplitRow, split).where(split.c.version_id == version_id).order_by(split.c.seq)
    return {row.name: row for row in fetch_all(SplitRow, connection, query)}


def list_development_splits(connection: Connection, before: int | None = None) -> list[SplitRow]:
    """Return the development splits of all versions of all studies.

    If `before` is not None, only those registered by events with a lower ID are included.
    """
    query = select_fields(SplitRow, split).where(
        split.c.held_out == 0, build_before_event_filter(split, before)
    )
    return fetch_all(SplitRow, connection, query.order_by(split.c.event, split.c.seq))


def get_digest_files_by_split(connection: Connection) -> dict[str, set[str]]:
    """Return the hashes of the digest files of each data split, keyed by the split's content hash.

    A digest file is a stored file that lists a hash for each example in a split. A split has one such file
    for each format in which its examples were hashed.
    """
    files = defaultdict(set)
    for split_sha256, digests_sha256 in connection.execute(
        select(split.c.sha256, split.c.digests_sha256).distinct()
    ):
        files[split_sha256].add(digests_sha256)
    return dict(files)
