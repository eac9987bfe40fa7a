"""Resolution of command-line targets into the jobs or versions to compare."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from sqlalchemy import Connection

from registry.db.studies.versions import list_version_names
from registry.errors import InputError
from registry.model.version import VersionName
from registry.protocol.paths import is_protocol_path
from registry.studies import lookup
from registry.views.diff.rows import Values
from registry.views.jobs import list_job_versions

MAX_SIDES = 50

_JOB_ID_PATTERN = re.compile(r"#?([0-9]{1,30})")


class Topic(StrEnum):
    """The section titles of a comparison, in display order."""

    JOB = "Job"
    PROTOCOL = "Protocol"
    PARAMETERS = "Parameters"
    INPUTS = "Inputs"
    DATA = "Data"
    JOBS = "Jobs"
    SOURCE = "Source"
    PROJECT_FILES = "Project files"
    STORED_FILES = "Stored files"
    ARRAYS = "Checkpoints and arrays"
    PACKAGES = "Packages"
    HARDWARE = "Hardware"
    CLAIMS = "Claims"
    RESULTS = "Results"
    SCORES = "Scores"
    METRICS = "Metrics"


@dataclass(frozen=True)
class Side:
    """One of the jobs or study versions that `sealbook diff` compares."""

    label: str  # "#12", or "wine@1"
    study: VersionName  # for a job, the version whose openings decide what is visible
    job_id: int | None


@dataclass(frozen=True)
class SideFacts:
    """The values that `sealbook diff` compares for one job or study version, grouped by topic."""

    topics: Mapping[Topic, Values]  # a topic is absent if it has no data yet
    readable_digests: set[str] = field(default_factory=set)  # files whose content can be diffed
    notes: Sequence[str] = ()
    entry_files: Mapping[str, str] = field(default_factory=dict)  # by stage, the file with its function


def resolve_diff_targets(
    connection: Connection, targets: Sequence[str], study: VersionName | None
) -> list[Side]:
    """Look up the jobs or study versions that `sealbook diff` compares, and return one for each target.

    Args:
        targets: Either job IDs, such as "12", or study version names, such as "wine@1".
        study: The study version whose openings decide whether a held-out job's outputs are visible. If it is
            None, a version that includes the job is chosen.

    Raises:
        InputError: There are too few or too many targets, one is unknown, or jobs and versions are mixed.
    """
    if not 2 <= len(targets) <= MAX_SIDES:
        raise InputError(f"Name from 2 to {MAX_SIDES} jobs or versions to compare, not {len(targets)}.")
    targets = [target.strip() for target in targets]
    job_matches = [match for target in targets if (match := _JOB_ID_PATTERN.fullmatch(target))]
    if len(job_matches) == len(targets):
        return [_resolve_job_diff_target(connection, int(match[1]), study) for match in job_matches]
    # A study may have a number for its name.
    studies = {version.plain for version in list_version_names(connection)}
    versions = [
        _resolve_version_diff_target(connection, target)
        for target in targets
        if target in studies or not _JOB_ID_PATTERN.fullmatch(target)
    ]
    if job := next((match[1] for match in job_matches if match[0] not in studies), None):
        raise InputError(
            f"#{job} is a job and {versions[0].label} is a version of a study, so they cannot be compared.\n"
            "Name only jobs, as in `12 17`, or only versions, as in `wine@1 wine@2`."
        )
    return versions


def _resolve_job_diff_target(connection: Connection, job_id: int, study: VersionName | None) -> Side:
    if not (versions := [study] if study else list_job_versions(connection, job_id)):
        raise InputError(f"No study has a job {job_id}. `sealbook runs STUDY` lists their IDs.")
    return Side(f"#{job_id}", versions[0], job_id)


def _resolve_version_diff_target(connection: Connection, target: str) -> Side:
    # Finding the study at a path would read that file, or run it, and a target may come from a browser.
    if is_protocol_path(target):
        raise InputError(f'"{target:.200}" is a path. Give the name of its study.')
    version = lookup.resolve_version(connection, target)
    return Side(f"{version.plain}@{version.version}", version, None)
