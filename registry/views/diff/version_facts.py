"""The values of a study's version that `sealbook diff` compares."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection

from registry.db.outputs.results import list_study_results
from registry.db.reporting import job_details, version_details
from registry.db.reporting.job_details import VersionJob
from registry.db.seal.claims import list_claim_rows
from registry.db.studies.sources import get_source_file_hashes
from registry.db.studies.versions import get_version_row, get_version_splits
from registry.display import format_count
from registry.formats.hashing import hash_json, to_canonical_json
from registry.formats.keys import canonicalize_protocol
from registry.model.protocol import Protocol
from registry.model.states import FINISHED_STATUSES
from registry.model.version import VersionName
from registry.studies.versions import load_version_protocol
from registry.views.diff import result_facts
from registry.views.diff.rows import Digest, Key, Values, flatten_values
from registry.views.diff.sides import Side, SideFacts, Topic

_Sources = Mapping[str, Mapping[str, str]]  # for each stage, and for the loader, its files' hashes by path


def collect_diff_values_per_version(connection: Connection, sides: Sequence[Side]) -> list[SideFacts]:
    """Return the protocol, data, source, environment and results of each study version in `sides`."""
    jobs = [job_details.list_version_jobs(connection, side.study) for side in sides]
    sources = [
        _load_stage_sources(connection, side.study, side_jobs)
        for side, side_jobs in zip(sides, jobs, strict=True)
    ]
    excerpted = set().union(*map(_find_stage_specific_paths, sources))
    return [
        _collect_version_diff_values(connection, side, side_jobs, source, excerpted)
        for side, side_jobs, source in zip(sides, jobs, sources, strict=True)
    ]


def _collect_version_diff_values(
    connection: Connection, side: Side, jobs: Sequence[VersionJob], sources: _Sources, excerpted: set[str]
) -> SideFacts:
    study, source = side.study, _collect_source_digests(sources, excerpted)
    protocol = load_version_protocol(connection, study.version_id)
    topics: dict[Topic, Values] = {
        Topic.PROTOCOL: _collect_protocol_values(
            protocol, get_version_row(connection, study.version_id).amendment
        ),
        Topic.DATA: _collect_split_values(connection, study),
        Topic.JOBS: _describe_job_counts(jobs),
        Topic.SOURCE: source,
    }
    readable = set(source.values())
    # A job that this version may not show counts as pending, even if another version has run it.
    if finished := [job for job in jobs if job.status in FINISHED_STATUSES]:
        topics |= _collect_environment_values(connection, finished) | _collect_version_outputs(
            connection, study, protocol, finished
        )
    if read_sets := job_details.get_last_read_sets(connection, [job.job_id for job in finished]):
        listings = (
            job_details.list_read_set_files(connection, read_set, None)
            for read_set in set(read_sets.values())
            if read_set
        )
        reads = {file for listing in listings for file in listing.items}
        topics[Topic.PROJECT_FILES] = _group_values_by_name(
            (file.path, Digest(file.sha256)) for file in reads
        )
        readable |= {file.sha256 for file in reads if file.is_kept}
    functions = {"data": protocol.data.load if protocol.data else ""} | {
        job.stage: job.function for job in jobs
    }
    entries = {
        stage: _format_source_name(function.rpartition(":")[0], stage, excerpted)
        for stage, function in functions.items()
    }
    return SideFacts(topics, readable, _build_version_notes(side.label, jobs), entries)


def _collect_protocol_values(protocol: Protocol, amendment: str | None) -> Values:
    document = canonicalize_protocol(protocol.model_dump(exclude_none=True))
    entries = {kind: document.pop(kind) for kind in ("claim", "stage")}
    stages = ", ".join(stage.name for stage in protocol.stage)
    data = _drop_empty_settings(document.pop("data", {}))
    values = flatten_values(
        _drop_empty_settings(document | {"amendment": amendment, "data": data, "stages": stages})
    )
    for kind, declarations in entries.items():
        for entry in declarations:
            name = entry.pop("name")
            values |= flatten_values(
                _drop_empty_settings(entry), f"claim {name}" if kind == "claim" else name
            )
    return values


def _drop_empty_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the protocol settings `settings` without the keys whose values are None or empty.

    `args = []` is kept, because for a stage that runs a script it differs from having no `args`.
    """
    return {
        key: value
        for key, value in settings.items()
        if value not in (None, "", {}, []) or (key, value) == ("args", [])
    }


def _collect_split_values(connection: Connection, study: VersionName) -> Values:
    values: dict[Key, Any] = {}
    for name, split in get_version_splits(connection, study.version_id).items():
        values |= {f"split {name}": Digest(split.sha256), f"split {name}: examples": split.n}
    return values


def _describe_job_counts(jobs: Iterable[VersionJob]) -> Values:
    by_stage: dict[str, Counter[str]] = defaultdict(Counter)
    for job in jobs:
        by_stage[job.stage + " (rehearsal)" * job.rehearsal][job.status] += 1
    return {
        stage: ", ".join(f"{n:,} {status}" for status, n in sorted(counts.items()))
        for stage, counts in by_stage.items()
    }


def _load_stage_sources(connection: Connection, study: VersionName, jobs: Iterable[VersionJob]) -> _Sources:
    hashes = {"data": get_version_row(connection, study.version_id).loader_sha256}
    hashes |= {job.stage: job.source_sha256 for job in jobs}
    return {stage: get_source_file_hashes(connection, digest) for stage, digest in hashes.items()}


def _find_stage_specific_paths(sources: _Sources) -> set[str]:
    """Return the paths of the source files that were stored with different content for different stages.

    This happens when a study is declared in one Python file, since each stage stores only an excerpt of that
    file.

    Args:
        sources: For each stage, and for the data loader, a mapping from each source file's path to its hash.
    """
    versions = Counter(path for path, _ in {file for files in sources.values() for file in files.items()})
    return {path for path, n in versions.items() if n > 1}


def _collect_source_digests(sources: _Sources, excerpted: set[str]) -> Values:
    return {
        _format_source_name(path, stage, excerpted): Digest(digest)
        for stage, files in sources.items()
        for path, digest in files.items()
    }


def _format_source_name(path: str, stage: str, excerpted: set[str]) -> str:
    return f"{path} ({stage})" if path in excerpted else path


def _collect_environment_values(connection: Connection, jobs: Iterable[VersionJob]) -> dict[Topic, Values]:
    settings = version_details.list_job_environments(connection, [job.job_id for job in jobs])
    packages = (pair for setting in settings for pair in json.loads(setting.packages or "{}").items())
    hardware = (
        pair for setting in settings for pair in vars(setting).items() if pair[0] != "packages" and pair[1]
    )
    return {Topic.PACKAGES: _group_values_by_name(packages), Topic.HARDWARE: _group_values_by_name(hardware)}


def _group_values_by_name(pairs: Iterable[tuple[str, str]]) -> Values:
    """Map each name in `pairs` to its value, or to a sorted list if it has several distinct values."""
    values_by_name = defaultdict(set)
    for name, value in pairs:
        values_by_name[name].add(value)
    return {
        name: sorted(values_by_name[name]) if len(values_by_name[name]) > 1 else values_by_name[name].pop()
        for name in sorted(values_by_name)
    }


def _collect_version_outputs(
    connection: Connection, study: VersionName, protocol: Protocol, jobs: Sequence[VersionJob]
) -> dict[Topic, Values]:
    stages, grids = {job.job_id: job.stage for job in jobs}, {s.name: s.grid for s in protocol.stage}
    job_labels = {job.job_id: _build_grid_labels(job, grids[job.stage]) for job in jobs}
    stored: dict[Key, Any] = {}
    for job_id, files in version_details.iter_job_file_listings(connection, stages):
        digest = (
            hash_json({file.path: file.sha256 for file in files}) if files[0].in_folder else files[0].sha256
        )
        name = files[0].name + "/" * files[0].in_folder
        stored[f"{' '.join([stages[job_id], *job_labels[job_id]])}: {name}"] = Digest(digest)
    return {
        Topic.STORED_FILES: stored,
        Topic.CLAIMS: result_facts.collect_claim_values(list_claim_rows(connection, study.study)),
        Topic.RESULTS: result_facts.collect_result_values(
            list_study_results(connection, study.study), job_labels
        ),
        Topic.SCORES: result_facts.collect_score_values(
            version_details.list_job_scores(connection, stages), job_labels
        ),
    }


def _build_grid_labels(job: VersionJob, grid: Iterable[str]) -> list[str]:
    """Return a `key=value` label for each parameter of `job` that is named in `grid`.

    `grid` holds the parameters that vary between the jobs of a stage. The other parameters are omitted, so
    that changing one of them does not change the job's name in a comparison.
    """
    params = json.loads(job.params)
    values = {key: params[key] for key in sorted(grid) if key in params}
    labels = [
        f"{key}={value if isinstance(value, str) else to_canonical_json(value)}"
        for key, value in values.items()
    ]
    return labels + ["(rehearsal)"] * job.rehearsal


def _build_version_notes(label: str, jobs: Sequence[VersionJob]) -> list[str]:
    sealed_count = sum(not job.is_shown for job in jobs)
    unfinished_count = sum(job.is_shown and job.status not in FINISHED_STATUSES for job in jobs)
    return [
        *[f"{label} is sealed, so it has no held-out results."] * bool(sealed_count),
        *[f"{label} has {format_count(unfinished_count, 'unfinished job')}."] * bool(unfinished_count),
    ]
