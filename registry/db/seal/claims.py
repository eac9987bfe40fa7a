"""Queries and ledger events for claims: the scores that they depend on, and their computed verdicts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, and_, func, select

from registry.db import ledger, views
from registry.db.ledger import build_row
from registry.db.queries import build_id_filter, fetch_all, fetch_scalar, select_fields
from registry.db.schema import (
    claim,
    claim_input,
    claim_result,
    clearance,
    ending,
    job,
    member,
    opening,
    rehearsal,
    score,
    version,
)
from registry.model.caveats import Caveat, parse_caveats
from registry.model.states import EventKind, Standing, Verdict


@dataclass(frozen=True)
class EvaluationJob:
    """A job whose scores can decide a claim: a held-out job, or its counterpart in a rehearsal."""

    id: int
    stage: str
    params: str
    context: str
    arm: str | None
    seed: int | None
    admitted: int | None  # ID of the event that permitted the job to run, or began its rehearsal
    finished: int | None  # ID of the commit event


@dataclass(frozen=True)
class ScoreRow:
    """A row of `score`: a reference to the per-example values of the score `name` on one split.

    Attributes:
        arm: The experimental condition that was scored.
        endpoint: The name of the model checkpoint that was scored.
        stands_for: In a rehearsal, the held-out split that `split` replaced.
        arrays_sha256: The hash of the file that has the values.
    """

    job_id: int
    name: str
    arm: str | None
    seed: int | None
    endpoint: str | None
    split: str
    stands_for: str | None
    arrays_sha256: str


@dataclass(frozen=True)
class ClaimResult:
    """The verdict on a claim, with the statistics that it is based on.

    The fields are the columns of the table `claim_result`, except for the result ID, the study version ID and
    the ledger event IDs.
    """

    name: str
    job_id: int
    rehearsed: bool
    alpha: float
    verdict: Verdict
    standing: Standing
    caveats: str
    reasons: str | None
    remarks: str | None
    note: str | None = None
    estimate: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    p_adjusted: float | None = None
    seeds: int | None = None
    examples: int | None = None
    n_groups: int | None = None
    interval_over: str | None = None
    by_seed: str = "{}"
    detectable: float | None = None
    with_more_seeds: float | None = None
    with_more_examples: float | None = None


@dataclass(frozen=True)
class ComputedClaim:
    """A claim's result, with the IDs of the jobs that it was computed from."""

    result: ClaimResult
    inputs: list[int]  # IDs of the finished jobs that the result was computed from


@dataclass(frozen=True)
class VerdictEvent:
    """A ledger event that recorded the verdicts of a study version's claims.

    Attributes:
        as_of: The ID of the last ledger event that was taken into account in computing the verdicts.
    """

    event: int
    version_id: int
    as_of: int


@dataclass(frozen=True)
class ClaimRow:
    """A row of the SQL view `claims`: a declared claim, with its statistics and verdict.

    The statistics and the verdict are None until a rehearsal or an opening has evaluated the claim.
    """

    study: str
    version: int
    name: str
    says: str
    result_id: int | None
    estimate: float | None
    low: float | None
    high: float | None
    p: float | None
    p_adjusted: float | None
    seeds: int | None
    examples: int | None
    n_groups: int | None
    interval_over: str | None
    by_seed: str | None
    verdict: Verdict | None
    standing: Standing | None
    reasons: str | None
    remarks: str | None
    note: str | None
    detectable: float | None
    with_more_seeds: float | None
    with_more_examples: float | None


def list_held_out_jobs(connection: Connection, version_id: int, as_of: int) -> list[EvaluationJob]:
    """Return the held-out jobs of version `version_id`, in their state just after ledger event `as_of`."""
    is_cleared = and_(
        clearance.c.job_id == job.c.id, clearance.c.version_id == version_id, clearance.c.event <= as_of
    )
    query = (
        select_fields(
            EvaluationJob, job, stage=member.c.stage, admitted=clearance.c.event, finished=ending.c.event
        )
        .join(member, and_(member.c.job_id == job.c.id, member.c.version_id == version_id))
        .outerjoin(clearance, is_cleared)
        .outerjoin(ending, and_(ending.c.finished_job_id == job.c.id, ending.c.event <= as_of))
        .where(job.c.sealed == 1)
    )
    return fetch_all(EvaluationJob, connection, query.order_by(job.c.id))


def list_rehearsed_jobs(connection: Connection, version_id: int, as_of: int) -> list[EvaluationJob]:
    """Return the jobs of the latest rehearsal of version `version_id`, as of ledger event `as_of`."""
    rehearsal_event = select(func.max(rehearsal.c.event)).where(
        rehearsal.c.version_id == version_id, rehearsal.c.event <= as_of
    )
    query = (
        select_fields(
            EvaluationJob, job, stage=member.c.stage, admitted=member.c.event, finished=ending.c.event
        )
        .join(member, and_(member.c.job_id == job.c.id, member.c.event == rehearsal_event.scalar_subquery()))
        .outerjoin(ending, and_(ending.c.finished_job_id == job.c.id, ending.c.event <= as_of))
    )
    return fetch_all(EvaluationJob, connection, query.order_by(job.c.id))


def list_scores_for_claims(connection: Connection, job_ids: Collection[int]) -> list[ScoreRow]:
    """Return the score rows of the jobs `job_ids`, ordered by job and then in the order written."""
    query = select_fields(ScoreRow, score).where(build_id_filter(score.c.job_id, job_ids))
    return fetch_all(ScoreRow, connection, query.order_by(score.c.job_id, score.c.seq))


def list_opened_version_ids(connection: Connection, study: str, as_of: int) -> list[int]:
    """Return the IDs of the versions of `study` that have been opened, oldest first.

    An amended version that only reuses an earlier version's opening is not included.

    Args:
        as_of: A ledger event ID. Only openings up to and including that event count.
    """
    query = select(version.c.id).distinct().join(opening, opening.c.version_id == version.c.id)
    study_query = query.where(version.c.study == study, opening.c.event <= as_of)
    return list(connection.scalars(study_query.order_by(version.c.id)))


def get_declared_claims(
    connection: Connection, version_ids: Collection[int]
) -> dict[int, list[tuple[str, str]]]:
    """Return the name and the statement of each claim of the study versions `version_ids`, by version ID.

    Versions with no claims are omitted.
    """
    query = select(claim.c.version_id, claim.c.name, claim.c.says).where(
        build_id_filter(claim.c.version_id, version_ids)
    )
    claims_by_version: dict[int, list[tuple[str, str]]] = {}
    for version_id, name, says in connection.execute(query.order_by(claim.c.event, claim.c.seq)):
        claims_by_version.setdefault(version_id, []).append((name, says))
    return claims_by_version


def get_verdict_cutoff_event(connection: Connection, version_id: int) -> int:
    """Return the ID of the last ledger event considered in the verdicts of version `version_id`.

    Return 0 if the version has no verdicts.
    """
    query = select(func.max(claim_result.c.as_of)).where(claim_result.c.version_id == version_id)
    return fetch_scalar(int, connection, query) or 0


def list_verdict_events(connection: Connection, version_ids: Collection[int]) -> list[VerdictEvent]:
    """Return the events that recorded claim verdicts for the versions `version_ids`, oldest first."""
    query = select_fields(VerdictEvent, claim_result).where(
        build_id_filter(claim_result.c.version_id, version_ids)
    )
    return fetch_all(VerdictEvent, connection, query.distinct().order_by(claim_result.c.event))


def list_computed_claims(connection: Connection, event: int) -> list[ComputedClaim]:
    """Return the claim results that ledger event `event` recorded, each with the IDs of its input jobs."""
    query = select_fields(ClaimResult, claim_result).add_columns(claim_result.c.id)
    rows = connection.execute(query.where(claim_result.c.event == event).order_by(claim_result.c.seq)).all()
    return [
        ComputedClaim(ClaimResult(*values), list_claim_input_ids(connection, result_id))
        for *values, result_id in rows
    ]


def list_claim_input_ids(connection: Connection, result_id: int) -> list[int]:
    """Return the sorted IDs of the jobs that the claim result `result_id` was computed from."""
    query = select(claim_input.c.job_id).where(claim_input.c.result_id == result_id)
    return list(connection.scalars(query.order_by(claim_input.c.job_id)))


def get_claim_caveats(connection: Connection, result_ids: Collection[int]) -> dict[int, list[Caveat]]:
    """Return the caveats stored with each of the claim results `result_ids`, by result ID."""
    query = select(claim_result.c.id, claim_result.c.caveats).where(
        build_id_filter(claim_result.c.id, result_ids)
    )
    return {row.id: parse_caveats(row.caveats) for row in connection.execute(query)}


def list_claim_rows(connection: Connection, study: str) -> list[ClaimRow]:
    """Return the claims of `study` with their statistics and verdicts, in the order of declaration."""
    query = select_fields(ClaimRow, views.claims).where(views.claims.c.study == study)
    return fetch_all(ClaimRow, connection, query.order_by(views.claims.c.position))


def record_claim_results(
    connection: Connection,
    subject: str,
    version_id: int,
    as_of: int,
    first_id: int,
    computed_claims: Sequence[ComputedClaim],
) -> None:
    """Append a VERDICT event to the ledger with the outcomes of the claims of study version `version_id`.

    Args:
        subject: A short description of the event.
        as_of: The ID of the last ledger event that was taken into account in computing the outcomes.
        first_id: The result ID to assign to the first claim. The others are numbered consecutively.
        computed_claims: The outcome of each claim, with the IDs of the jobs that it was computed from.
    """
    numbered_claims = list(enumerate(computed_claims, first_id))
    tables = {
        claim_result: [
            build_row(computed.result, id=result_id, version_id=version_id, as_of=as_of)
            for result_id, computed in numbered_claims
        ],
        claim_input: [
            {"result_id": result_id, "job_id": job_id}
            for result_id, computed in numbered_claims
            for job_id in computed.inputs
        ],
    }
    ledger.append_event(connection, EventKind.VERDICT, subject, tables)
