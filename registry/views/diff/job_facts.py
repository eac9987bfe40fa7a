"""The values of a job that `sealbook diff` compares."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection

from registry.db import schema
from registry.db.reporting import job_details
from registry.db.reporting.job_details import Artifact, Checkpoint, JobAttempt, VersionJob
from registry.db.reporting.runs import get_last_metric_values
from registry.db.reporting.version_details import list_job_scores
from registry.db.studies.sources import get_source_file_hashes
from registry.display import extract_summary_line
from registry.model.states import FINISHED_STATUSES
from registry.model.version import VersionName
from registry.views.diff import result_facts
from registry.views.diff.rows import Digest, Key, Values, flatten_values
from registry.views.diff.sides import SideFacts, Topic
from registry.views.jobs import get_version_job
from registry.views.runs import load_job_metrics


def collect_job_diff_values(connection: Connection, study: VersionName, job_id: int) -> SideFacts:
    """Return the values of job `job_id` that `sealbook diff` compares, grouped by topic.

    They are the job's study, stage, function, status, parameters, inputs, source code, environment and
    outputs. If the job is held out and no opening of the study version `study` covers it, the source code,
    environment and outputs are omitted.
    """
    job = get_version_job(connection, study, job_id)
    context = json.loads(job.context)
    identity = {
        "study": study.study,
        "stage": job.stage,
        "function": job.function,
        "args": context.get("args"),
    }
    state = {
        "status": job.status.value,
        "reason": job.reason and extract_summary_line(job.reason),
        "rehearsal": job.rehearsal or None,
    }
    topics: dict[Topic, Values] = {
        Topic.JOB: _drop_none_values(identity | state),
        Topic.PARAMETERS: flatten_values(json.loads(job.params)),
        Topic.INPUTS: _collect_inputs(connection, study, job_id),
    }
    if not job.is_shown:
        note = f"#{job_id} is sealed in {study.study}, so only its parameters and inputs are compared."
        return SideFacts(topics, notes=[note])

    source = get_source_file_hashes(connection, job.source_sha256)
    readable = set(source.values())
    topics[Topic.DATA] = {
        f"split {name}": Digest(digest) for name, digest in context.get("splits", {}).items()
    }
    topics[Topic.SOURCE] = {path: Digest(digest) for path, digest in source.items()}
    if attempts := job_details.list_job_attempts(connection, job_id):
        finished = (attempt for attempt in attempts if attempt.status in FINISHED_STATUSES)
        topics |= _collect_attempt_values(next(finished, attempts[-1]))
    if job_id in (read_sets := job_details.get_last_read_sets(connection, [job_id])):
        read_set = read_sets[job_id]
        reads = job_details.list_read_set_files(connection, read_set, None).items if read_set else []
        topics[Topic.PROJECT_FILES] = {file.path: Digest(file.sha256) for file in reads}
        readable |= {file.sha256 for file in reads if file.is_kept}
    if job.status in FINISHED_STATUSES:
        topics |= _collect_job_outputs(connection, study, job_id)
        readable |= set(topics[Topic.STORED_FILES].values())
    elif last_logged := load_job_metrics(connection, study, job_id).values:
        topics[Topic.METRICS] = _collect_metrics(last_logged)
    notes = _build_job_notes(job, is_traced=job_id in read_sets)
    return SideFacts(topics, readable, notes, {job.stage: job.function.rpartition(":")[0]})


def _collect_inputs(connection: Connection, study: VersionName, job_id: int) -> Values:
    by_stage = defaultdict(list)
    for dependency in job_details.list_input_jobs(connection, study.study, job_id, None).items:
        by_stage[dependency.stage].append(f"#{dependency.job_id}")
    return {stage: ", ".join(labels) for stage, labels in by_stage.items()}


def _collect_attempt_values(attempt: JobAttempt) -> dict[Topic, Values]:
    environment = {key: getattr(attempt, key) for key in ("host", "device", "hardware", "engine", "seconds")}
    packages = {Topic.PACKAGES: json.loads(attempt.packages)} if attempt.packages else {}
    return {Topic.HARDWARE: _drop_none_values(environment), **packages}


def _collect_job_outputs(connection: Connection, study: VersionName, job_id: int) -> dict[Topic, Values]:
    files = job_details.list_job_files(connection, job_id, None).items
    results = job_details.list_job_results(connection, study.study, job_id, None).items
    logged = get_last_metric_values(connection, [job_id]).get(job_id, {})
    return {
        Topic.STORED_FILES: {
            f"{file.name}/{file.path}" if file.in_folder else file.name: Digest(file.sha256) for file in files
        },
        Topic.ARRAYS: _collect_array_digests(connection, job_id),
        Topic.RESULTS: result_facts.collect_result_values(results, {}),
        Topic.SCORES: result_facts.collect_score_values(list_job_scores(connection, [job_id]), {}),
        Topic.METRICS: _collect_metrics(logged),
    }


def _collect_metrics(logged: Mapping[str, float | None]) -> Values:
    return {name: "undefined" if logged[name] is None else logged[name] for name in sorted(logged)}


def _collect_array_digests(connection: Connection, job_id: int) -> Values:
    checkpoints = job_details.list_job_outputs(connection, Checkpoint, schema.checkpoint, job_id, None).items
    artifacts = job_details.list_job_outputs(connection, Artifact, schema.saved, job_id, None).items
    names = [
        *(f"checkpoint {checkpoint.endpoint}" for checkpoint in checkpoints),
        *(artifact.name for artifact in artifacts),
    ]
    hashes = [
        *(checkpoint.sha256 for checkpoint in checkpoints),
        *(artifact.sha256 for artifact in artifacts),
    ]
    return {
        name: Digest(digest)
        for name, digest in zip(result_facts.add_suffixes_to_duplicate_names(names), hashes, strict=True)
    }


def _build_job_notes(job: VersionJob, *, is_traced: bool) -> list[str]:
    if job.status not in FINISHED_STATUSES:
        reads = " Its project files are those that it had read when it stopped." * is_traced
        return [f"#{job.job_id} has not finished ({job.status}), so it has no outputs to compare.{reads}"]
    return [] if is_traced else [f"#{job.job_id} ran before Sealbook recorded the files that jobs read."]


def _drop_none_values(values: Mapping[str, Any]) -> dict[Key, Any]:
    return {key: value for key, value in values.items() if value is not None}
