"""Queries on the public views `results` and `certificates`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, func, select

from registry.db import schema, views
from registry.db.queries import fetch_all, get_next_id, select_fields
from registry.db.study_filters import build_version_filter
from registry.model.caveats import Caveat, Remark
from registry.model.states import Standing, Verdict


@dataclass(frozen=True)
class ResultRow:
    """A row of the SQL view `results`: an estimate with its confidence interval, for one study version.

    The row is either a result that a stage recorded, or the outcome of a claim.
    """

    study: str
    version: int
    stage: str
    job_id: int
    params: str
    result_id: int
    name: str
    labels: str
    by_seed: str
    estimate: float | None
    low: float | None
    high: float | None
    n: int
    missing: int
    predicted: str | None
    verdict: Verdict | None
    standing: Standing
    reasons: str | None
    remarks: str | None
    note: str | None
    primary_rank: int | None
    interval_over: str | None
    namesakes: int | None  # the number of held-out primary results with this name, if there are several

    def list_caveats(self, caveats_by_job: Mapping[int, Sequence[Caveat]]) -> list[Caveat]:
        """Return the caveats (warnings) that limit this result as evidence.

        These are the caveats of the job that recorded the result. One more is added if the study declares
        this result as a main outcome and other results have the same name. Call this only on a result that a
        stage recorded, not on the outcome of a claim.

        Args:
            caveats_by_job: The caveats of each job, by job ID.
        """
        shared_name_remarks = (
            [Caveat.from_facts(Remark.SHARED_NAME, n=self.namesakes, name=self.name)]
            if self.namesakes
            else []
        )
        return [*dict.fromkeys(caveats_by_job.get(self.job_id, ())), *shared_name_remarks]


@dataclass(frozen=True)
class StandingCount:
    """The number of a study's results that have the same name, standing and `reasons`.

    Attributes:
        reasons: The text that explains why the results are exploratory, or "" if there is none.
        primary_rank: The rank of `name` among the study's declared main outcomes, or None if it is not one.
    """

    study: str
    standing: Standing
    reasons: str
    name: str
    primary_rank: int | None
    count: int


@dataclass(frozen=True)
class FallbackCertificate:
    """A record that no candidate for the prediction policy `name` could be shown to meet its loss bound.

    A policy is a prediction rule, such as a decision threshold. When no candidate passes the statistical
    test, the policy uses a predeclared fallback, which has no guarantee.

    Attributes:
        arm: The experimental condition to which the policy applies.
        endpoint: The name of the model checkpoint to which the policy applies.
        note: The explanation of why no candidate passed.
    """

    name: str
    arm: str | None
    seed: int | None
    endpoint: str | None
    note: str


_result = views.results.c
_IS_STAGE_RESULT = _result.interval_over == "seeds"  # the view's other rows are claims


def get_next_result_id(connection: Connection) -> int:
    """Return the first unused result ID. Results and claim results share one ID sequence."""
    return max(get_next_id(connection, table) for table in (schema.result, schema.claim_result))


def list_study_results(
    connection: Connection, study: str, *, primary_only: bool = False, limit: int | None = None
) -> list[ResultRow]:
    """Return the results that the stages of `study` recorded. The outcomes of claims are not included.

    The primary results, which the study declares as its main outcomes, come first, in the order of
    declaration.

    Args:
        primary_only: Whether to return only the primary results.
        limit: The maximum number of results, or None for all.
    """
    query = select_fields(ResultRow, views.results).where(_result.study == study, _IS_STAGE_RESULT)
    if primary_only:
        query = query.where(_result.primary_rank.is_not(None))
    order = (_result.primary_rank.nulls_last(), _result.result_id)
    return fetch_all(ResultRow, connection, query.order_by(*order).limit(limit))


def count_results(connection: Connection, study: str) -> int:
    """Return the number of results that the stages of `study` recorded, not counting claims."""
    return connection.scalars(select(func.count()).where(_result.study == study, _IS_STAGE_RESULT)).one()


def list_result_rows_across_versions(connection: Connection, result_id: int) -> list[ResultRow]:
    """Return one row for each study version that includes result `result_id`, highest version first."""
    query = select_fields(ResultRow, views.results).where(_result.result_id == result_id)
    return fetch_all(ResultRow, connection, query.order_by(_result.version.desc(), _result.study))


def count_results_by_standing(connection: Connection, study: str | None) -> list[StandingCount]:
    """Count the results that stages recorded, grouped by name, standing and the reasons for that standing.

    Args:
        study: The study version whose results are counted. None means the current version of every study.
    """
    reasons = func.coalesce(_result.reasons, "")
    query = (
        select_fields(StandingCount, views.results, reasons=reasons, count=func.count())
        .where(build_version_filter(views.results, study), _IS_STAGE_RESULT)
        .group_by(_result.study, _result.standing, _result.reasons, _result.name, _result.primary_rank)
        .order_by(_result.study, _result.standing, reasons, _result.primary_rank)
    )
    return fetch_all(StandingCount, connection, query)


def list_policies_using_fallback(connection: Connection, study: str) -> list[FallbackCertificate]:
    """Return the prediction policies of `study` that have no statistical guarantee and use their fallback.

    A policy is a prediction rule, such as a decision threshold, that is chosen from a list of candidates. It
    uses its predeclared fallback if no candidate could be shown to keep the loss below the required bound.
    """
    columns = views.certificates.c
    query = select_fields(FallbackCertificate, views.certificates).where(
        columns.study == study, columns.note.is_not(None)
    )
    return fetch_all(
        FallbackCertificate,
        connection,
        query.order_by(columns.name, columns.arm, columns.seed, columns.endpoint),
    )
