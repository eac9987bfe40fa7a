"""Describes each kind of database row that a job can record, such as metrics, checkpoints and scores.

The code that records, reads, audits and exports job outputs is generic, and uses these descriptions.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy import Table

from registry.db import schema
from registry.job import rechecks
from registry.job.rechecks import Recheck

_STATE = ("arm", "seed", "endpoint")
_SPLIT = ("split", "stands_for")


@dataclass(frozen=True, eq=False)
class OutputKind:
    """The description of one kind of database row that jobs record, such as metrics or checkpoints.

    Attributes:
        table: The table that holds the rows.
        noun: The term for one row in messages, such as "timing".
        view: The name of the public SQL view of the rows. `Input.rows` also accepts this name.
        key: The columns whose combined values must be unique within one job.
        json: The columns that hold JSON, which `Input.rows` parses.
        recheck: How the audit recomputes a row's values, or None if it does not recompute them.
        examples: A mapping from column names in the output of the command `sealbook examples` to columns of
            `table`. It is None if that command does not export this kind of row.
    """

    table: Table
    noun: str
    view: str | None
    key: tuple[str, ...] = ()
    json: tuple[str, ...] = ()
    recheck: Recheck | None = None
    examples: Mapping[str, str] | None = None


METRIC = OutputKind(schema.metric, "metric", "metrics")
TRIAL = OutputKind(schema.trial, "trial", "trials", json=("params",))
ARTIFACT = OutputKind(schema.saved, "artifact", "artifacts", key=("name",))
FILE = OutputKind(schema.saved_file, "file", "files", key=("name", "position"))
CHECKPOINT = OutputKind(schema.checkpoint, "checkpoint", "checkpoints", key=_STATE)
MASK_OUTCOME = OutputKind(
    schema.mask_outcome,
    "mask outcome",
    "mask_outcomes",
    key=(*_SPLIT, "scope", "mask", *_STATE),
    recheck=rechecks.MASK_OUTCOMES,
    examples={"scope": "scope", "mask": "mask", "macs": "macs", "reference": "reference"},
)
CLASS_OUTCOME = OutputKind(
    schema.class_outcome, "class outcome", "class_outcomes", recheck=rechecks.CLASS_OUTCOMES
)
POLICY = OutputKind(schema.policy, "policy", "policies", key=("name", *_STATE), json=("spec",))
POLICY_OUTCOME = OutputKind(
    schema.policy_outcome,
    "policy outcome",
    "policy_outcomes",
    key=("name", *_SPLIT, *_STATE),
    recheck=rechecks.POLICY_OUTCOMES,
    examples={"policy": "name", "reference": "reference"},
)
TIMING = OutputKind(
    schema.timing, "timing", "timings", key=("name", "labels", *_STATE, "pass_index"), json=("labels",)
)
RESULT = OutputKind(
    schema.result,
    "result",
    "results",
    key=("name", "labels"),
    json=("labels", "by_seed"),
    recheck=rechecks.INTERVALS,
)
SCORE = OutputKind(
    schema.score,
    "score",
    "scores",
    key=("name", *_SPLIT, *_STATE),
    recheck=rechecks.SCORES,
    examples={"score": "name"},
)
CERTIFICATE = OutputKind(schema.certificate, "certificate", "certificates", recheck=rechecks.CERTIFICATES)
CERTIFIED_RISK = OutputKind(
    schema.certified_risk,
    "certified risk",
    "certified_risks",
    json=("among",),
    recheck=rechecks.CERTIFIED_RISKS,
)
READING = OutputKind(schema.reading, "reading", None)

ALL = (
    METRIC,
    TRIAL,
    ARTIFACT,
    FILE,
    CHECKPOINT,
    MASK_OUTCOME,
    CLASS_OUTCOME,
    POLICY,
    POLICY_OUTCOME,
    TIMING,
    RESULT,
    SCORE,
    CERTIFICATE,
    CERTIFIED_RISK,
    READING,
)
BY_VIEW = {kind.view: kind for kind in ALL if kind.view}
