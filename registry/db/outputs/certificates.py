"""Queries for certificates, and for the data that is needed to verify them.

A certificate is a statistical guarantee that a prediction policy keeps one or more losses below set bounds.
"""

from dataclasses import dataclass

from sqlalchemy import Connection, select

from registry.db import schema, views
from registry.db.queries import fetch_all, select_fields


@dataclass(frozen=True)
class RiskRow:
    """A row of the SQL view `certified_risks`: an upper confidence bound on a prediction policy's loss.

    A prediction policy is a rule for making predictions, such as a decision threshold.

    Attributes:
        name: The name of the policy.
        arm: The experimental condition to which the policy applies.
        endpoint: The name of the model checkpoint to which the policy applies.
        risk: The name of the bound.
        among: The column values, as JSON, that select the examples to which the bound applies.
        alpha: The upper bound on the loss. It holds with probability at least 1 - `delta`.
        n: The number of examples.
        harmed: The number of examples that the baseline gets right and the policy gets wrong.
        repaired: The number of examples that the policy gets right and the baseline gets wrong.
        answered: The number of examples on which the policy does not abstain.
    """

    name: str
    arm: str | None
    seed: int | None
    endpoint: str | None
    risk: str
    loss: str
    among: str
    alpha: float
    delta: float
    n: int
    harmed: int | None
    repaired: int | None
    answered: int | None


def list_policy_risk_bounds(connection: Connection, study: str) -> list[RiskRow]:
    """Return the upper confidence bounds on loss that were established for the policies of `study`.

    A policy is a prediction rule, such as a decision threshold. It is chosen from candidates by testing
    whether each keeps the loss below the bound. A policy is omitted if no candidate passed that test, since
    it then has no guarantee.
    """
    columns = views.certified_risks.c
    query = select_fields(RiskRow, views.certified_risks).where(
        columns.study == study, columns.choice.is_not(None)
    )
    order = (columns.name, columns.arm, columns.seed, columns.endpoint, columns.job_id, columns.risk)
    return fetch_all(RiskRow, connection, query.order_by(*order))


def get_job_context(connection: Connection, job_id: int) -> str:
    """Return the JSON text that describes the data splits and settings of job `job_id`."""
    context: str = connection.scalars(select(schema.job.c.context).where(schema.job.c.id == job_id)).one()
    return context


def get_split_size(connection: Connection, sha256: str) -> int:
    """Return the number of examples in the split whose data has the hash `sha256`.

    Several study versions may record the same split. If their sizes disagree, SQLAlchemy raises an error.
    """
    split = schema.split.c
    example_count: int = connection.scalars(select(split.n).where(split.sha256 == sha256).distinct()).one()
    return example_count
