"""Renders the tables of `sealbook status`."""

from collections.abc import Sequence
from itertools import groupby

from rich.console import Group, RenderableType
from rich.table import Table

from registry.db.outputs.metrics import LivePoint
from registry.db.reporting.activity import FailedJob, StudyAttempt
from registry.display import extract_summary_line
from registry.model.states import JOB_STATUSES
from registry.terminal.output import build_spend_table, build_table, render_text
from registry.views.status import StatusOverview

# Only a few metrics fit. They are ordered by name length, since short names such as "loss" usually matter
# most.
_MAX_METRICS = 3


def render_status(overview: StatusOverview, *, one_study: bool, live_first: bool = False) -> RenderableType:
    """Return the tables of `sealbook status` for `overview`, as one Rich renderable.

    Args:
        one_study: Whether `overview` covers a single study, so that the column "study" is omitted.
        live_first: Whether the tables of hosts, attempts and spending precede those of each stage's job
            counts.
    """
    if not overview.stages:
        return render_text("No study has been run yet.")
    stage_tables, activity_tables = _build_stage_tables(overview), _build_activity_tables(overview, one_study)
    tables = [*activity_tables, *stage_tables] if live_first else [*stage_tables, *activity_tables]
    parts: list[RenderableType] = [part for status_table in tables for part in (status_table, "")]
    return Group(*parts[:-1])


def _build_stage_tables(overview: StatusOverview) -> list[Table]:
    tables = []
    for (study, version), stages in groupby(overview.stages, lambda row: (row.study, row.version)):
        lines = [
            (row.stage, *(getattr(row, status) for status in JOB_STATUSES), row.seconds) for row in stages
        ]
        tables.append(
            build_table(
                ["stage", *JOB_STATUSES, "job seconds"],
                lines,
                f"{study} v{version}: {overview.phases[study]}",
            )
        )
    return tables


def _build_activity_tables(overview: StatusOverview, one_study: bool) -> list[Table]:
    def get_job_cells(row: StudyAttempt | FailedJob) -> Sequence[object]:
        return (row.study, row.stage, row.job_id)[one_study:]

    job_columns = ["study", "stage", "job"][one_study:]
    sections: dict[str, tuple[list[str], Sequence[Sequence[object]]]] = {
        "Hosts": (
            ["host", "device", "hardware", "running", "finished", "lost"],
            [
                (device.host, device.device, device.hardware, device.running, device.finished, device.lost)
                for device in overview.devices
            ],
        ),
        "Running": (
            [*job_columns, "host", "device", "progress", "latest"],
            [
                (
                    *get_job_cells(attempt),
                    attempt.host,
                    attempt.device,
                    _format_percent(attempt.progress),
                    _format_metrics(overview.latest.get(attempt.attempt_id, [])),
                )
                for attempt in overview.running
            ],
        ),
        "Lost leases": (
            [*job_columns, "host", "device", "why"],
            [
                (*get_job_cells(attempt), attempt.host, attempt.device, attempt.reason)
                for attempt in overview.lost
            ],
        ),
        "Failed": (
            [*job_columns, "reason"],
            [(*get_job_cells(row), extract_summary_line(row.reason)) for row in overview.failed],
        ),
    }
    tables = [build_table(columns, lines, title) for title, (columns, lines) in sections.items() if lines]
    return [*tables, build_spend_table(overview.spend, "Spend")] if overview.spend else tables


def _format_percent(progress: float | None) -> str | None:
    return None if progress is None else f"{progress:.0%}"


def _format_metrics(points: list[LivePoint]) -> str | None:
    parts = []
    for point in points[:_MAX_METRICS]:
        value = point.kind if point.value is None else render_text(point.value).plain
        parts.append(f"{point.name} {value}" + ("" if point.step is None else f" @{point.step}"))
    return ", ".join(parts) or None
