"""The two tables in a report's section "Record": the study's cost, and its stages."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection

from registry.db.attempts.budgets import list_study_costs
from registry.db.studies.jobs import StudyJob
from registry.model.money import format_dollars
from registry.model.version import VersionName
from registry.report.parts import Table


def build_cost_table(connection: Connection, study: VersionName) -> Table:
    """Return a report table of what the study version `study` and its earlier versions have cost.

    There is one row for each budget. It gives the number of attempts, their duration, the dollars reserved
    for them, and the whole budget's billed total and spending limit.
    """
    rows = [
        {
            "budget": cost.budget,
            "attempts": cost.attempts,
            "seconds": cost.seconds,
            "reserved": format_dollars(cost.reserved),
            "metered": format_dollars(cost.metered) or "no reading",
            "cap": format_dollars(cost.cap) or "none",
        }
        for cost in list_study_costs(connection, study)
    ]
    note = (
        "This version and earlier ones, failed attempts included. A job reused from another study costs "
        "nothing here. The meter and the cap are the whole budget's."
    )
    return Table("Cost", rows, note)


def build_stages_table(all_jobs: Sequence[StudyJob], protocol: dict[str, Any]) -> Table:
    """Return a report table of each stage's job counts, opened held-out splits and parameters.

    Args:
        all_jobs: The jobs of one study version. Rehearsal jobs among them are not counted.
        protocol: That version's protocol, parsed from JSON.
    """
    jobs = [job for job in all_jobs if not job.rehearsal]
    statuses: dict[str, Counter[str]] = defaultdict(Counter)
    for job in jobs:
        statuses[job.stage][job.status] += 1
    stages = {stage["name"]: stage for stage in protocol["stage"]}
    rows = []
    for name, counts in statuses.items():
        settings = stages[name].get("grid", {}) | stages[name].get("params", {})
        rows.append(
            {
                "stage": name,
                "jobs": ", ".join(f"{n:,} {status}" for status, n in counts.items()),
                "opens": ", ".join(stages[name].get("opens", ())),
                "grid and parameters": "  ".join(
                    f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()
                ),
            }
        )
    hardware = "; ".join(dict.fromkeys(job.hardware for job in jobs if job.hardware))
    return Table("Stages", rows, f"Run on: {hardware}." if hardware else "")
