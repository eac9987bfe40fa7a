"""Declares the view columns that the query modules use. A test checks that the real views have them."""

from sqlalchemy import Table, TableClause, column, table

from registry.db import schema

DECLARED_VIEWS: list[TableClause] = []


def _declare_view(name: str, columns: str) -> TableClause:
    DECLARED_VIEWS.append(table(name, *map(column, columns.split())))
    return DECLARED_VIEWS[-1]


def declare_output_view(name: str, output_table: Table) -> TableClause:
    """Return a SQLAlchemy description of the existing SQL view `name`, which exposes `output_table` to users.

    The view has the columns `study`, `version` and `stage`, and those of `output_table` except `event` and
    `seq`.
    """
    output_columns = [key for key in output_table.columns.keys() if key not in ("event", "seq")]  # noqa: SIM118
    return table(name, *map(column, ["study", "version", "stage", *output_columns]))


clock = _declare_view("clock", "now")
named_version = _declare_view("named_version", "version_id version study")
study_job = _declare_view("study_job", "study version_id job_id job_key shown")
attempt_state = _declare_view(
    "attempt_state",
    "attempt_id job_id version_id stage host device hardware status reason exit_code seconds engine ended",
)

studies = _declare_view(
    "studies",
    "study version question registered_at amendment frozen_at opened_at freeze_sha256 protocol_sha256 "
    "protocol git_commit git_dirty",
)
jobs = _declare_view(
    "jobs",
    "study version stage job_id params arm status attempts hardware engine seconds reason rehearsal job_key "
    "position",
)
attempts = _declare_view(
    "attempts",
    "study version stage job_id attempt_id status reason host device started_at seconds progress "
    "reservation_id budget reserved",
)
results = _declare_view(
    "results",
    "study version stage job_id result_id name labels estimate low high n missing standing reasons predicted "
    "verdict note by_seed primary_rank params remarks interval_over namesakes",
)
claims = _declare_view(
    "claims",
    "study version name says result_id estimate low high p p_adjusted seeds examples verdict standing "
    "reasons remarks note interval_over n_groups alpha by_seed detectable with_more_seeds with_more_examples "
    "position",
)
attempt_metrics = _declare_view(
    "attempt_metrics", "study version stage job_id attempt_id status arm seed name step value kind"
)
notes = _declare_view("notes", "study version job_id note_id author text noted_at on_version")
spend = _declare_view("spend", "budget cap guard reserved metered hourly allowance")
metrics = declare_output_view("metrics", schema.metric)
certificates = declare_output_view("certificates", schema.certificate)
certified_risks = declare_output_view("certified_risks", schema.certified_risk)
