"""The table definitions. The triggers, and the views that users query, are defined in the migrations.

The "scientific" tables are those that the ledger covers. Each of their rows is written once, by the ledger
event in its `event` column. JSON is stored as canonical text, flags as 0 or 1 and money as millionths of a
dollar, so that a row has the same hash on SQLite and Postgres.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

from sqlalchemy import BigInteger, Column, Double, Index, MetaData, Table, Text, UniqueConstraint
from sqlalchemy.schema import SchemaItem

metadata = MetaData(
    naming_convention={"uq": "%(table_name)s_%(column_0_N_name)s_key", "pk": "%(table_name)s_pkey"}
)

SCIENTIFIC_TABLES: list[Table] = []
OUTPUT_TABLES: list[Table] = []


@dataclass(frozen=True, eq=False)
class StoredColumn:
    """A column whose values are hashes of files in the file store. `holds` says what those files contain."""

    column: Column[str]
    holds: str  # data, digests, source, snapshot, arrays, weights or file


@cache
def get_column_types(table: Table) -> dict[str, type]:
    """Return the Python type of each column of `table`, by column name, in schema order."""
    return {column.name: column.type.python_type for column in table.columns}


def _build_text_column(name: str, *, null: bool = False, **options: Any) -> Column[str]:
    return Column(name, Text, nullable=null, **options)


def _build_int_column(name: str, *, null: bool = False, **options: Any) -> Column[int]:
    return Column(name, BigInteger, nullable=null, autoincrement=False, **options)


def _build_real_column(name: str, *, null: bool = True) -> Column[float]:
    return Column(name, Double, nullable=null)


def _build_file_hash_column(name: str, content_kind: str) -> Column[str]:
    """Define a text column whose values are the hashes of files in the file store.

    Args:
        content_kind: What the files contain, such as "weights". It is saved in the column's `info`, by which
            integrity checks and exports find all columns that refer to files.
    """
    return _build_text_column(name, info={"stored": content_kind})


def _define_event_data_table(name: str, *items: SchemaItem) -> Table:
    key = _build_int_column("event", primary_key=True), _build_int_column("seq", primary_key=True)
    SCIENTIFIC_TABLES.append(Table(name, metadata, *key, *items, sqlite_with_rowid=False))
    return SCIENTIFIC_TABLES[-1]


def _define_output_table(name: str, *items: SchemaItem, index_columns: tuple[str, ...] = ()) -> Table:
    """Define a table of job outputs, with a `job_id` column and an index on `job_id` and `index_columns`."""
    OUTPUT_TABLES.append(
        _define_event_data_table(
            name, _build_int_column("job_id"), *items, Index(f"{name}_job", "job_id", *index_columns)
        )
    )
    return OUTPUT_TABLES[-1]


def _build_model_state_columns() -> list[SchemaItem]:
    return [
        _build_text_column("arm", null=True),
        _build_int_column("seed", null=True),
        _build_text_column("endpoint", null=True),
    ]


def _build_outcome_columns() -> list[SchemaItem]:
    return [
        *_build_model_state_columns(),
        _build_text_column("split"),
        # In a rehearsal, the held-out split that `split` stood in for.
        _build_text_column("stands_for", null=True),
        _build_int_column("n"),
        _build_real_column("coverage", null=False),
        _build_real_column("accuracy"),
        _build_real_column("ce"),
        _build_int_column("harmed", null=True),
        _build_int_column("repaired", null=True),
        _build_text_column("reference", null=True),
        _build_file_hash_column("arrays_sha256", "arrays"),
    ]


def _build_mask_columns() -> list[SchemaItem]:
    return [
        _build_text_column("scope"),
        _build_int_column("mask"),
        _build_text_column("bits"),
        _build_int_column("macs", null=True),
    ]


def _build_metric_point_columns() -> list[SchemaItem]:
    return [
        _build_text_column("name"),
        _build_int_column("step", null=True),
        _build_real_column("value"),
        _build_text_column("kind"),
    ]


event = Table(
    "event",
    metadata,
    _build_int_column("id", primary_key=True),
    _build_text_column("kind"),
    _build_text_column("subject"),
    _build_text_column("happened_at"),
    _build_text_column("digests"),
    _build_text_column("previous"),
    _build_text_column("sha256"),
    sqlite_with_rowid=False,
)
origin = _define_event_data_table("origin", _build_text_column("registry_id"))

# Studies

version = _define_event_data_table(
    "study_version",
    _build_int_column("id", unique=True),
    _build_text_column("study"),
    _build_int_column("number"),
    _build_text_column("question"),
    _build_text_column("protocol"),
    _build_text_column("protocol_sha256"),
    _build_text_column("loader_sha256"),
    _build_text_column("facts"),
    _build_text_column("fingerprint"),
    _build_text_column("amendment", null=True),
    _build_text_column("git_commit", null=True),
    _build_int_column("git_dirty", null=True),
    UniqueConstraint("study", "number"),
)
# The Sealbook release of a version's built-in protocols and source. Versions from 0.1.0 have no row.
version_release = _define_event_data_table(
    "version_release",
    _build_int_column("version_id", unique=True),
    _build_text_column("number"),
    _build_text_column("protocols"),
)
# The column `recalled` holds a study's `StudySettings`, as JSON. The newest row is the one in effect.
registration = _define_event_data_table(
    "registration", _build_text_column("study"), _build_text_column("recalled")
)
primary_name = _define_event_data_table(
    "primary_name",
    _build_int_column("version_id"),
    _build_text_column("name"),
    UniqueConstraint("version_id", "name"),
)
split = _define_event_data_table(
    "split",
    _build_int_column("version_id"),
    _build_text_column("name"),
    _build_int_column("held_out"),
    _build_int_column("n"),
    _build_file_hash_column("sha256", "data"),
    _build_file_hash_column("digests_sha256", "digests"),
    _build_text_column("identity_columns"),
    UniqueConstraint("version_id", "name"),
)
source_file = _define_event_data_table(
    "source_file",
    _build_text_column("source_sha256"),
    _build_text_column("path"),
    _build_file_hash_column("sha256", "source"),
    UniqueConstraint("source_sha256", "path"),
)
job = _define_event_data_table(
    "job",
    _build_int_column("id", unique=True),
    _build_text_column("job_key", unique=True),
    _build_text_column("function"),
    _build_text_column("params"),
    _build_text_column("source_sha256"),
    _build_text_column("context"),
    _build_text_column("arm", null=True),
    _build_int_column("seed", null=True),
    _build_int_column("sealed"),
)
job_input = _define_event_data_table(
    "job_input",
    _build_int_column("job_id"),
    _build_text_column("stage"),
    _build_int_column("input_id"),
    Index("job_input_job", "job_id"),
)
member = _define_event_data_table(
    "member",
    _build_int_column("version_id"),
    _build_text_column("stage"),
    _build_int_column("job_id"),
    _build_int_column("rehearsed"),
    Index("member_version", "version_id", "job_id"),
    Index("member_job", "job_id"),
)
rehearsal = _define_event_data_table(
    "rehearsal",
    _build_int_column("version_id"),
    _build_text_column("stand_ins"),
    Index("rehearsal_version", "version_id"),
)

# The seal

manifest = _define_event_data_table(
    "manifest",
    _build_int_column("version_id", unique=True),
    _build_text_column("sha256"),
    _build_text_column("content"),
)
opening = _define_event_data_table(
    "opening",
    _build_int_column("version_id"),
    _build_text_column("split"),
    UniqueConstraint("version_id", "split"),
)
clearance = _define_event_data_table(
    "clearance",
    _build_int_column("job_id"),
    _build_int_column("version_id"),
    _build_int_column("opened_version_id"),
    _build_text_column("reasons", null=True),  # see `model.caveats.parse_reason_text`
    UniqueConstraint("job_id", "version_id"),
)
# The hashes of the project's files at a version's freeze and at its opening. Versions from 0.1.0 have no row.
snapshot = _define_event_data_table(
    "snapshot",
    _build_int_column("version_id"),
    _build_text_column("moment"),
    _build_file_hash_column("sha256", "snapshot"),
    UniqueConstraint("version_id", "moment"),
)
# Each version that had opened any of a split's examples by the time that this version did.
prior_opening = _define_event_data_table(
    "prior_opening",
    _build_int_column("version_id"),
    _build_text_column("split"),
    _build_int_column("opened_version_id"),
    Index("prior_opening_version", "version_id"),
)
caveat = _define_event_data_table(
    "caveat",
    _build_int_column("job_id"),
    _build_int_column("version_id"),
    _build_text_column("kind"),
    _build_int_column("is_reason"),
    _build_text_column("facts"),
    _build_text_column("text"),
    Index("caveat_job", "version_id", "job_id"),
)

# An opening or look that the store had recorded and that this database lost in a rollback. `facts` is JSON.
recalled_opening = _define_event_data_table(
    "recalled_opening",
    _build_text_column("event_sha256"),
    _build_text_column("study"),
    _build_int_column("number"),
    _build_text_column("split"),
    _build_text_column("opened_at"),
    _build_int_column("n"),
    _build_text_column("sha256"),
    _build_file_hash_column("digests_sha256", "digests"),
    _build_text_column("identity_columns"),
    _build_text_column("facts"),
)
# The checkpoints that `gc --weights` released for deletion. `version_id` is the study's version at the time.
given_up = _define_event_data_table(
    "given_up", _build_int_column("version_id"), _build_text_column("sha256"), _build_int_column("size")
)

# Money and attempts

budget = _define_event_data_table(
    "budget",
    _build_text_column("name"),
    _build_int_column("cap"),
    _build_int_column("guard"),
    _build_int_column("hourly"),
    _build_real_column("allowance", null=False),
)
meter = _define_event_data_table(
    "meter",
    _build_text_column("budget"),
    _build_int_column("total"),
    Index("meter_budget", "budget", "event"),
)
reservation = _define_event_data_table(
    "reservation",
    _build_text_column("budget"),
    _build_int_column("micros"),
    _build_int_column("total"),
    _build_real_column("timeout"),
    Index("reservation_budget", "budget", "event"),
)
# The attempts of one group are written by one event, and share the reservation of that event.
attempt = _define_event_data_table(
    "attempt",
    _build_int_column("id", unique=True),
    _build_int_column("job_id"),
    _build_int_column("version_id"),
    _build_text_column("stage"),
    _build_text_column("host"),
    _build_text_column("device"),
    _build_text_column("hardware"),
    Index("attempt_job", "job_id", "id"),
)
ending = _define_event_data_table(
    "ending",
    _build_int_column("attempt_id", unique=True),
    # Set if the status is done or diverged. It is unique because a job finishes only once.
    _build_int_column("finished_job_id", null=True, unique=True),
    _build_text_column("status"),
    _build_text_column("reason", null=True),
    _build_int_column("exit_code"),
    _build_real_column("seconds"),
    _build_text_column("engine", null=True),
    _build_text_column("packages", null=True),
)
look = _define_event_data_table(
    "look",
    _build_int_column("attempt_id"),
    _build_int_column("job_id"),
    _build_text_column("kind"),
    Index("look_job", "job_id"),
)
# The metrics logged by an attempt that did not finish, ordered by `seq`. A held-out job has no row here.
attempt_metric = _define_event_data_table(
    "attempt_metric",
    _build_int_column("attempt_id"),
    _build_int_column("job_id"),
    *_build_metric_point_columns(),
    Index("attempt_metric_attempt", "attempt_id", "name"),
)

# The project files that attempts read and wrote

trace = _define_event_data_table(
    "trace",
    _build_int_column("attempt_id", unique=True),
    _build_text_column("root"),
    _build_text_column("git_commit", null=True),
    _build_int_column("git_dirty", null=True),
    _build_real_column("began", null=False),
    _build_real_column("ended", null=False),
    _build_text_column("read_set", null=True),
    _build_int_column("exposed"),
    _build_text_column("splits"),
)
# The jobs of a grid mostly read the same files, so each distinct set is stored once, under its hash.
read_file = _define_event_data_table(
    "read_file",
    _build_text_column("read_set"),
    _build_text_column("path"),
    _build_text_column("sha256"),
    _build_text_column("how"),
    _build_int_column("writer_id", null=True),
    UniqueConstraint("read_set", "path"),
    Index("read_file_how", "how"),
)
written_file = _define_event_data_table(
    "written_file",
    _build_int_column("attempt_id"),
    _build_text_column("path_key"),
    _build_text_column("path", null=True),
    _build_text_column("sha256", null=True),
    Index("written_file_path", "path_key"),
)
kept_file = _define_event_data_table(
    "kept_file", _build_file_hash_column("sha256", "source"), UniqueConstraint("sha256")
)

# Job outputs

metric = _define_output_table("metric", *_build_metric_point_columns(), index_columns=("name",))
saved = _define_output_table("saved", _build_text_column("name"), _build_file_hash_column("sha256", "arrays"))
checkpoint = _define_output_table(
    "checkpoint",
    *_build_model_state_columns(),
    _build_int_column("epoch", null=True),
    _build_file_hash_column("sha256", "weights"),
)
mask_outcome = _define_output_table("mask_outcome", *_build_outcome_columns(), *_build_mask_columns())
class_outcome = _define_output_table(
    "class_outcome", *_build_outcome_columns(), *_build_mask_columns(), _build_int_column("label")
)
policy = _define_output_table(
    "policy", _build_text_column("name"), *_build_model_state_columns(), _build_text_column("spec")
)
policy_outcome = _define_output_table(
    "policy_outcome",
    _build_text_column("name"),
    *_build_outcome_columns(),
    _build_real_column("cost", null=False),
)
certificate = _define_output_table(
    "certificate",
    _build_text_column("name"),
    *_build_model_state_columns(),
    _build_text_column("split"),
    _build_text_column("loss"),
    _build_real_column("alpha", null=False),
    _build_real_column("delta", null=False),
    _build_int_column("n"),
    _build_int_column("candidates"),
    _build_int_column("passed"),
    _build_int_column("choice", null=True),
    _build_text_column("note", null=True),
)
certified_risk = _define_output_table(
    "certified_risk",
    _build_text_column("name"),
    *_build_model_state_columns(),
    _build_text_column("split"),
    _build_text_column("risk"),
    _build_text_column("loss"),
    _build_text_column("among"),
    _build_real_column("alpha", null=False),
    _build_real_column("delta", null=False),
    _build_int_column("n"),
    _build_int_column("passed_alone"),
    _build_int_column("choice", null=True),
    # The chosen candidate's counts.
    _build_int_column("harmed", null=True),
    _build_int_column("repaired", null=True),
    _build_int_column("answered", null=True),
)
timing = _define_output_table(
    "timing",
    _build_text_column("name"),
    *_build_model_state_columns(),
    _build_text_column("labels"),
    _build_int_column("pass_index"),
    _build_real_column("seconds", null=False),
    _build_int_column("items"),
    _build_text_column("hardware"),
)
result = _define_output_table(
    "result",
    _build_int_column("id", unique=True),
    _build_text_column("name"),
    _build_text_column("labels"),
    _build_text_column("by_seed"),
    _build_real_column("estimate"),
    _build_real_column("low"),
    _build_real_column("high"),
    _build_int_column("n"),
    _build_int_column("missing"),
    _build_text_column("predicted", null=True),
    _build_text_column("note", null=True),
    # 1 if it has a prediction and lacks a seed. Rows from before 0.3.0 have NULL, and keep their verdict.
    _build_int_column("incomplete", null=True),
)
reading = _define_output_table(
    "reading",
    _build_int_column("input_id", null=True),
    _build_text_column("kind"),
    _build_text_column("name"),
)
score = _define_output_table(
    "score",
    _build_text_column("name"),
    *_build_model_state_columns(),
    _build_text_column("split"),
    _build_text_column("stands_for", null=True),
    _build_int_column("n"),
    _build_real_column("mean"),
    _build_file_hash_column("arrays_sha256", "arrays"),
)
# One row for each file of a stored directory, numbered from 0 by `position`. For a single file, `path` is its
# file name.
saved_file = _define_output_table(
    "saved_file",
    _build_text_column("name"),
    _build_int_column("position"),
    _build_int_column("in_folder"),
    _build_text_column("path"),
    _build_int_column("size"),
    _build_file_hash_column("sha256", "file"),
)
# The rows of one trial follow each other, and `position` counts them from 0.
trial = _define_output_table(
    "trial",
    _build_text_column("params"),
    _build_int_column("position"),
    _build_text_column("name", null=True),
    _build_real_column("value"),
    _build_text_column("kind"),
)

# Claims

claim = _define_event_data_table(
    "claim",
    _build_int_column("version_id"),
    _build_text_column("name"),
    _build_text_column("says"),
    UniqueConstraint("version_id", "name"),
)
# One event computes all of a version's claims, and the newest such event is the one in effect. IDs come from
# the same sequence as those of `result`.
claim_result = _define_event_data_table(
    "claim_result",
    _build_int_column("id", unique=True),
    _build_int_column("version_id"),
    _build_text_column("name"),
    _build_int_column("as_of"),  # the last event that it takes into account
    _build_int_column("job_id"),  # the last of the jobs in `claim_input`
    _build_int_column("rehearsed"),
    *map(_build_real_column, ("estimate", "low", "high", "p", "p_adjusted")),
    _build_real_column("alpha", null=False),
    *(_build_int_column(name, null=True) for name in ("seeds", "examples", "n_groups")),
    _build_text_column("interval_over", null=True),
    _build_text_column("by_seed"),
    _build_text_column("verdict"),
    _build_text_column("standing"),
    _build_text_column("caveats"),
    *(_build_text_column(name, null=True) for name in ("reasons", "remarks", "note")),
    *map(_build_real_column, ("detectable", "with_more_seeds", "with_more_examples")),
    Index("claim_result_version", "version_id", "event"),
)
claim_input = _define_event_data_table(
    "claim_input",
    _build_int_column("result_id"),
    _build_int_column("job_id"),
    Index("claim_input_result", "result_id"),
)

# Notes, each on either a version or a job

note = _define_event_data_table(
    "note",
    _build_int_column("id", unique=True),
    _build_int_column("version_id", null=True),
    _build_int_column("job_id", null=True),
    _build_text_column("author"),
    _build_text_column("text"),
    Index("note_job", "job_id"),
)

# Scratch tables, which the ledger does not cover

setting = Table(
    "setting", metadata, _build_text_column("name", primary_key=True), _build_text_column("value")
)
lease = Table(
    "lease",
    metadata,
    _build_int_column("attempt_id", primary_key=True),
    _build_int_column("job_id"),
    _build_real_column("expires_at", null=False),
    _build_text_column("machine"),
    _build_int_column("pid"),
    _build_text_column("device"),
    _build_int_column("timed"),
    _build_real_column("progress"),
    _build_int_column("reprieved", null=True),
)
live_metric = Table(
    "live_metric",
    metadata,
    _build_int_column("attempt_id"),
    *_build_metric_point_columns(),
    _build_int_column("position", null=True),  # increases in the order logged
    Index("live_metric_attempt", "attempt_id"),
)
# The newest chunks of a work order's output, keyed by the order's first attempt.
live_output = Table(
    "live_output",
    metadata,
    _build_int_column("attempt_id", primary_key=True),
    _build_int_column("position", primary_key=True),
    _build_text_column("text"),
)

LEDGER_TABLES = [event, *SCIENTIFIC_TABLES]
SCRATCH_TABLES = [setting, lease, live_metric, live_output]
STORED_COLUMNS = [
    StoredColumn(column, column.info["stored"])
    for table in SCIENTIFIC_TABLES
    for column in table.columns
    if "stored" in column.info
]
