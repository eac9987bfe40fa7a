"""Conversion of a study's jobs and results to the runs of an experiment tracker, such as Weights & Biases."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from registry.audit.remarks import list_missing_primary_results
from registry.db.outputs.metrics import MetricPoint, list_job_metric_points
from registry.db.outputs.results import count_results, list_study_results
from registry.db.seal.caveats import get_study_caveats
from registry.db.studies.jobs import StudyJob, list_study_jobs
from registry.db.studies.versions import get_study_row
from registry.formats.hashing import hash_json
from registry.handle import Registry
from registry.model.states import FINISHED_STATUSES
from registry.model.version import VersionName
from registry.views.claims import list_claim_views
from registry.views.labels import build_distinct_labels
from registry.views.notices import build_notices

MAX_RESULTS = 1000
_SHARED_COLUMNS = "estimate low high interval_over verdict standing reasons remarks result_id"
TIME_METRIC, GROUP_TIME_METRIC = "training_seconds", "group_training_seconds"


@dataclass(frozen=True)
class TrackerRun:
    """A run to send to an experiment tracker: one job, or the results of a study."""

    id: str  # the same at every mirroring
    name: str
    kind: str
    config: dict[str, Any]
    summary: dict[str, Any]
    history: list[dict[str, float]] = field(default_factory=list)

    def serialize_text_fields(self) -> str:
        """Return this run's name, kind, config, summary and metric names as JSON, to scan for secrets."""
        metric_names = sorted({name for row in self.history for name in row})
        return json.dumps([self.name, self.kind, self.config, self.summary, metric_names], default=str)


def build_tracker_runs(registry: Registry, study: VersionName) -> Iterator[TrackerRun]:
    """Yield an experiment tracker run for each finished, non-rehearsal job of `study` that logged metrics.

    One more run follows, whose summary holds the study's claims and results.
    """
    with registry.db.read() as connection:
        row, jobs = get_study_row(connection, study.study), list_study_jobs(connection, study.study)
    stages = {stage["name"]: stage for stage in json.loads(row.protocol)["stage"]}
    identity = {"study": study.plain, "version": study.version, "registry": registry.id}
    for job in jobs:
        if job.status in FINISHED_STATUSES and not job.rehearsal:
            with registry.db.read() as connection:
                points = list_job_metric_points(connection, study.study, job.job_id)
            if points:
                yield _build_tracker_run_for_job(job, points, stages[job.stage], identity)

    field_names = ("question", "protocol_sha256", "freeze_sha256", "registered_at", "frozen_at", "opened_at")
    config = {"sealbook": identity | {name: getattr(row, name) for name in field_names}}
    yield TrackerRun(
        hash_json(identity)[:24], "results", "results", config, _build_results_summary(registry, study)
    )


def _build_tracker_run_for_job(
    job: StudyJob, points: list[MetricPoint], stage: dict[str, Any], identity: dict[str, Any]
) -> TrackerRun:
    steps: dict[int | None, dict[str, float]] = defaultdict(dict)
    for point in points:
        if (value := point.logged) is not None:
            steps[point.step][point.name] = value
    stepless_values = steps.pop(None, {})
    # Runs that train together log the whole group's time, so it gets another name than one run's own.
    is_group_time = stepless_values.get("runs_on_clock", stage.get("together", 1)) > 1
    history = [
        {"epoch": step}
        | {
            GROUP_TIME_METRIC if is_group_time and name == TIME_METRIC else name: value
            for name, value in values.items()
        }
        for step, values in sorted(steps.items(), key=lambda item: item[0] or 0)
        if step is not None
    ]
    params = json.loads(job.params)
    origin = identity | {
        name: getattr(job, name) for name in ("stage", "job_id", "job_key", "hardware", "engine")
    }
    return TrackerRun(
        id=hash_json([identity, job.stage, job.job_key])[:24],
        name=" ".join([job.stage, *(f"{key}={params[key]}" for key in stage.get("grid", ()))]),
        kind=job.stage,
        config=params | {"sealbook": origin},
        summary=stepless_values | {"sealbook/status": job.status.value},
        history=history,
    )


def _build_results_summary(registry: Registry, version: VersionName) -> dict[str, Any]:
    study = version.study
    with registry.db.read() as connection:
        rows = list_study_results(connection, study, limit=MAX_RESULTS)
        total = count_results(connection, study)
        claims = list_claim_views(connection, version)
        unreported = list_missing_primary_results(connection, version)
        notices = build_notices(rows, get_study_caveats(connection, study), study, claims)
    summary: dict[str, Any] = {"sealbook/results_left_out": total - len(rows)}
    if notices:
        summary["sealbook/advice"] = [f"{notice.line}. {notice.advice}" for notice in notices]
    if unreported:
        summary["sealbook/never_reported"] = unreported
    for claim in claims:
        summary[f"claim/{claim.row.name}"] = _collect_summary_fields(
            claim.row, "says", "p", "p_adjusted", "seeds", "examples"
        )
    for row, labels in zip(rows, build_distinct_labels(rows), strict=True):
        summary[" ".join([row.name, *labels])] = _collect_summary_fields(row, "n")
    return summary


def _collect_summary_fields(row: object, *extra_columns: str) -> dict[str, Any]:
    values = {column: getattr(row, column) for column in (*_SHARED_COLUMNS.split(), *extra_columns)}
    return {
        column: str(value) if isinstance(value, StrEnum) else value
        for column, value in values.items()
        if value is not None
    }
