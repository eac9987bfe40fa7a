"""Repairing the file store: finding missing or damaged files, restoring them, and reporting what stays lost.

The restoration methods are tried in order of cost, cheapest first.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial

from sqlalchemy import Connection

from registry.attempts import head_markers
from registry.audit.retroactive_reasons import apply_retroactive_reasons
from registry.db.reporting.lineage import list_dependent_results
from registry.db.storage.file_provenance import (
    find_jobs_that_read_split,
    find_versions_containing_jobs,
    list_jobs_with_descendants,
)
from registry.db.storage.files import get_stored_file_kinds
from registry.db.studies.versions import list_version_names
from registry.errors import RefusedError
from registry.execution.devices import discovery
from registry.handle import Registry
from registry.maintenance.repair import copies, derivation, jobs, project_files
from registry.maintenance.repair.missing_files import MissingFile, RepairTracker
from registry.maintenance.rerun.project_locator import LocalProject
from registry.maintenance.rerun.rerun_process import RerunOptions
from registry.seal.rollback_recovery import recover_openings
from registry.store.store import Store


@dataclass(frozen=True)
class RepairRequest:
    """The options of `sealbook repair`.

    Attributes:
        study: The only study whose files are checked, or None for all.
        backup_locations: The paths or URLs of archives and stores from which to copy files.
        weights_study: A study whose deliberately deleted or omitted checkpoints are restored too, or None.
        may_run_any: Whether to also run code that costs money, takes long, overwrites changed project files,
            or has never run on this host.
    """

    options: RerunOptions
    study: str | None = None
    backup_locations: Sequence[str] = ()
    weights_study: str | None = None
    may_run_any: bool = False
    dry_run: bool = False


@dataclass(frozen=True)
class Dependants:
    """The studies, jobs and results that depend on a missing file. The field names are shown to the user."""

    studies: list[str] = field(default_factory=list)
    jobs: list[int] = field(default_factory=list)
    results: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class RepairReport:
    """The files that a repair restored, and those that are still missing with their dependants."""

    checked_count: int
    restored: list[MissingFile]  # in a dry run, those for which the right bytes were found
    to_try: list[MissingFile]  # in a dry run, those for which a loader or a job would be run
    lost: list[tuple[MissingFile, Dependants]]


def repair_store(registry: Registry, request: RepairRequest) -> RepairReport:
    """Restore the missing and damaged files in the file store of `registry`, and return a report.

    A file is stored only if its contents have the hash that the database recorded.

    The database is changed only by adding missing records. Openings and looks that a database rollback erased
    are restored from their marker files in the store. If a restored file reveals a fact that lowers a
    result's standing, that fact is recorded and the affected verdicts are recomputed.
    """
    if request.options.device:
        discovery.resolve_devices(request.options.device)
    locate_project = cache(partial(LocalProject.from_version, registry))
    with ExitStack() as stack:
        backups = [copies.open_backup_source(location, stack) for location in request.backup_locations]
        _restore_store_marker(registry, request)
        for message in () if request.dry_run else recover_openings(registry):
            request.options.note(message)
        tracker = RepairTracker(registry, request.study, request.weights_study, dry_run=request.dry_run)
        copies.restore_files_from_cache(tracker)
        for backup in backups:
            copies.restore_files_from_backup(tracker, backup)
    project_files.restore_files_from_projects(tracker, locate_project)
    derivation.restore_project_snapshots(tracker, locate_project)  # before any job can write to the project
    derivation.restore_splits_from_loaders(tracker, locate_project, may_run_any=request.may_run_any)
    derivation.restore_example_digests(tracker)
    jobs.restore_files_by_rerunning_jobs(
        tracker, locate_project, request.options, may_run_any=request.may_run_any
    )
    if not request.dry_run:
        # A restored file may show that examples had been opened before.
        for message in apply_retroactive_reasons(registry):
            request.options.note(message)
        head_markers.publish_head_and_release_pins(registry)

    remaining = tracker.list_unrestored_files()
    with registry.db.read() as connection:
        lost = [(file, _find_file_dependants(connection, file)) for file in remaining if not file.would_try]
    restored = [file for file in tracker.missing_files.values() if file.restored_from]
    return RepairReport(
        tracker.checked_count,
        restored,
        [file for file in remaining if file.would_try],
        lost,
    )


def _restore_store_marker(registry: Registry, request: RepairRequest) -> None:
    """If the file store has lost the marker file with the registry's ID, as after a wipe, write it again.

    Raises:
        RefusedError: The store is not in the default location and has none of the registry's files, and
            `request` names no backup. It may then be an unmounted disk or a wrong URL, which must not be
            written to.
    """
    store = Store(registry.store_url)
    if store.volume.list_names("registries"):
        return
    file = registry.db.location.file
    is_default_store = file is not None and store.volume.directory == file.parent / "artifacts"
    directories = store.volume.list_names("")
    candidate_digests = (
        digest for digest in registry.db.read_with_retry(get_stored_file_kinds) if digest[:2] in directories
    )
    has_files = any(
        store.volume.get_size(f"{digest[:2]}/{digest}") is not None for digest in candidate_digests
    )
    if not (is_default_store or has_files or request.backup_locations):
        raise RefusedError(
            f"the store {store.url} holds nothing of this registry.\n"
            "Check its disk and SEALBOOK_STORE. If the store is lost, give a copy with --from."
        )
    if not request.dry_run:
        store.add_registry(registry.id)
        request.options.note(f"The store {store.url} had lost the mark of its registry, and has it again.")
    registry.store = store


def _find_file_dependants(connection: Connection, missing_file: MissingFile) -> Dependants:
    """Return the studies, jobs and results that depend on `missing_file`.

    A result also counts as depending on every file that was registered with its study version, as it does in
    `sealbook audit`.
    """
    direct = missing_file.job_ids | (
        find_jobs_that_read_split(connection, missing_file.sha256)
        if "data" in missing_file.content_kinds
        else set()
    )
    job_ids = list_jobs_with_descendants(connection, direct)
    versions = find_versions_containing_jobs(connection, job_ids).union(missing_file.version_ids)
    direct_versions = {version_id for use in missing_file.uses for version_id in use.versions}
    return Dependants(
        [
            version_name.study
            for version_name in list_version_names(connection)
            if version_name.version_id in versions
        ],
        job_ids,
        [
            f"{result.name} (#{result.id})"
            for result in list_dependent_results(connection, (), missing_file.job_ids, direct_versions)
        ],
    )
