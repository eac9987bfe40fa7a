"""Registers a study's current definition (its draft) as a version, and adds rehearsals to a version."""

from collections.abc import Mapping, Sequence

from sqlalchemy import Connection

from registry import limits
from registry.attempts import lifecycle
from registry.db.attempts.leases import find_running_host
from registry.db.registration import (
    NewJobs,
    NewVersion,
    get_latest_rehearsal_job_keys,
    get_next_version_id,
    record_rehearsal,
    record_settings,
    record_version,
)
from registry.db.seal.openings import list_study_clearances
from registry.db.studies.jobs import JobDependency, JobMembership, JobRow, get_job_ids_by_key, get_next_job_id
from registry.db.studies.sources import SourceFile, get_registered_source_hashes
from registry.db.studies.versions import (
    SplitRow,
    VersionRow,
    get_current_version_id,
    get_digest_files_by_split,
    get_study_settings,
)
from registry.errors import RefusedError
from registry.formats.hashing import to_canonical_json
from registry.formats.values import to_label_text
from registry.handle import Registry
from registry.model.job_graph import JobSpec
from registry.model.study_state import StudyAction
from registry.model.version import Version
from registry.project import git
from registry.redaction.scanner import SecretScanner
from registry.registration import changes
from registry.registration.draft import Draft
from registry.seal.caveats import at_opening
from registry.splits import storage
from registry.studies import transitions, versions


def needs_amendment(connection: Connection, draft: Draft) -> bool:
    """Return whether registering `draft` would change an opened study, which requires an amendment."""
    return bool(
        draft.previous
        and draft.is_new
        and not transitions.version_allows_action(connection, draft.previous, StudyAction.CHANGE)
    )


def register_draft(registry: Registry, draft: Draft, amendment: str | None) -> Version:
    """Register `draft`, a study as its files now define it, and return the resulting version.

    If `draft` equals the study's latest version, that version is returned and no new one is created.

    Args:
        amendment: The user's reason for changing a study that has been opened.

    Raises:
        RefusedError: An amendment is needed and none is given, the current version is running, or another
            process has just registered a different version.
    """
    study = draft.protocol.name
    if amendment:
        scanner = SecretScanner.from_directories(*filter(None, [draft.directory]))
        amendment = scanner.redact(amendment, certain_only=True)
    digests: dict[str, str] = {}
    checkout: tuple[str | None, int | None] = (None, None)
    if draft.is_new:
        with registry.db.read() as connection:
            # Another process may have registered, and even opened, this same draft in the meantime.
            if get_current_version_id(connection, study) == (draft.previous and draft.previous.id):
                _require_amendment_if_needed(connection, draft, amendment)
        digests = _store_files(registry, draft)
        checkout = git.read_git_state(draft.directory) if draft.directory else checkout

    with registry.db.write() as connection:
        lifecycle.record_lost_attempts_in_version(connection, draft.previous.id if draft.previous else None)
        settings = draft.settings if get_study_settings(connection, study) != draft.settings else None
        latest = versions.load_current_version(connection, study)
        if latest and latest.fingerprint == draft.fingerprint:
            if settings:
                record_settings(connection, study, latest.number, settings)
            return latest
        if (latest and latest.id) != (draft.previous and draft.previous.id):
            raise RefusedError(
                f"another process has just registered a different {study}. Run again to compare."
            )
        _require_amendment_if_needed(connection, draft, amendment)
        _require_not_running(connection, draft)

        row = VersionRow(
            id=get_next_version_id(connection),
            study=study,
            number=latest.number + 1 if latest else 1,
            question=draft.protocol.question,
            protocol=to_canonical_json(draft.protocol.to_canonical_dict()),
            protocol_sha256=draft.protocol_sha256,
            loader_sha256=draft.loader_sha256,
            facts=draft.facts,
            fingerprint=draft.fingerprint,
            amendment=amendment,
            git_commit=checkout[0],
            git_dirty=checkout[1],
        )
        record_version(connection, _build_version_rows(connection, draft, row, digests), settings)
        return versions.load_version(connection, row.id)


def register_rehearsal(
    registry: Registry, version: Version, jobs: Sequence[JobSpec], stand_ins: Mapping[str, str]
) -> None:
    """Record `jobs` as a rehearsal of `version`, unless its latest rehearsal has the same jobs.

    Args:
        stand_ins: For each held-out split, the name of the split that replaces it in the rehearsal.

    Raises:
        RefusedError: The study has been opened.
    """
    with registry.db.write() as connection:
        if not transitions.version_allows_action(connection, version, StudyAction.REHEARSE):
            raise RefusedError(f"{version.study} has been opened, so there is nothing left to rehearse.")
        if get_latest_rehearsal_job_keys(connection, version.id) != {job.key for job in jobs}:
            new_jobs = _build_job_rows(connection, jobs, version.id, rehearsed=True)
            record_rehearsal(connection, version.label, version.id, to_canonical_json(stand_ins), new_jobs)


def _require_amendment_if_needed(connection: Connection, draft: Draft, amendment: str | None) -> None:
    if needs_amendment(connection, draft) and not amendment:
        raise RefusedError(
            f"{draft.protocol.name} has changed since its held-out data was opened: "
            f"{'; '.join(changes.describe_draft_changes(connection, draft)[:8])}.\n"
            'Undo the change, or record it with --amend "reason". '
            "Held-out results that it reruns become exploratory."
        )


def _require_not_running(connection: Connection, draft: Draft) -> None:
    """Raise `RefusedError` if the version that `draft` would replace is running on any host."""
    if draft.previous and (host := find_running_host(connection, draft.previous.id)):
        raise RefusedError(
            f"{draft.protocol.name} is running on {host}, and differs here: "
            f"{'; '.join(changes.describe_draft_changes(connection, draft)[:8])}.\n"
            "Use the same code and data as that host, or stop it first."
        )


def _store_files(registry: Registry, draft: Draft) -> dict[str, str]:
    """Write the source files and the splits of `draft` to the file store.

    Returns:
        A map from the hash of each split's data to the hash of its file of example hashes.
    """
    for content in {content for captured in draft.sources for content in captured.files.values()}:
        registry.store.put(content)
    stored_digests, digests = registry.db.read_with_retry(get_digest_files_by_split), {}
    for split in draft.splits.values():
        if split.content is not None and split.sha256 not in digests:
            digests[split.sha256] = storage.store_split(
                registry.store, split, stored_digests.get(split.sha256, ())
            )
    # A split that was not reloaded keeps its existing digest file, in either format.
    return {data: min(files) for data, files in stored_digests.items()} | digests


def _build_version_rows(
    connection: Connection, draft: Draft, row: VersionRow, digests: Mapping[str, str]
) -> NewVersion:
    stored_sources = get_registered_source_hashes(connection)
    sources = {
        captured.sha256: captured.hashes
        for captured in draft.sources
        if captured.sha256 not in stored_sources
    }
    jobs = _build_job_rows(connection, draft.jobs, row.id, rehearsed=False)
    return NewVersion(
        row=row,
        release=draft.release,
        primary=draft.protocol.primary,
        claims={claim.name: claim.says for claim in draft.protocol.claim},
        splits=[
            SplitRow(
                row.id,
                split.name,
                split.held_out,
                split.n,
                split.sha256,
                digests[split.sha256],
                to_canonical_json(split.identity),
            )
            for split in draft.splits.values()
        ],
        source_files=[
            SourceFile(source_sha256, *file)
            for source_sha256, hashes in sources.items()
            for file in hashes.items()
        ],
        jobs=jobs,
        clearances=at_opening.inherit_clearances(
            list_study_clearances(connection, row.study),
            draft.protocol,
            row.id,
            (member.job_id for member in jobs.members),
        ),
    )


def _build_job_rows(
    connection: Connection, jobs: Sequence[JobSpec], version_id: int, *, rehearsed: bool
) -> NewJobs:
    id_by_key = get_job_ids_by_key(connection)
    new_jobs = [job for job in jobs if job.key not in id_by_key]
    id_by_key |= {job.key: job_id for job_id, job in enumerate(new_jobs, get_next_job_id(connection))}
    return NewJobs(
        jobs=[
            JobRow(
                id=id_by_key[job.key],
                job_key=job.key,
                function=job.code.function,
                params=to_canonical_json(job.params),
                source_sha256=job.code.source_sha256,
                context=to_canonical_json(job.context),
                arm=to_label_text(job.params.get("arm")),
                seed=limits.to_int64_or_none(job.params.get("seed")),
                sealed=job.sealed,
            )
            for job in new_jobs
        ],
        links=[
            JobDependency(id_by_key[job.key], stage, id_by_key[key])
            for job in new_jobs
            for stage, keys in job.inputs.items()
            for key in keys
        ],
        members=[JobMembership(version_id, job.stage, id_by_key[job.key], rehearsed) for job in jobs],
    )
