"""The query for the policies (recorded choices, such as thresholds) that a study version's freeze fixes."""

from dataclasses import dataclass

from sqlalchemy import Connection

from registry.db.queries import fetch_all, select_fields
from registry.db.schema import job, manifest, member, policy


@dataclass(frozen=True)
class PolicyRow:
    """A policy (a choice such as a threshold), with the stage and parameters of the job that recorded it."""

    name: str
    stage: str
    job_id: int
    params: str
    arm: str | None
    seed: int | None
    endpoint: str | None
    spec: str  # JSON


def list_frozen_policies(connection: Connection, version_id: int) -> list[PolicyRow]:
    """Return the policies (recorded choices, such as thresholds) that the freeze of `version_id` fixed.

    They come from the version's jobs that use no held-out data, in the order in which those jobs are defined.
    The list is empty if the version is not frozen.
    """
    query = (
        select_fields(PolicyRow, policy, stage=member.c.stage, params=job.c.params)
        .join(job, job.c.id == policy.c.job_id)
        .join(member, member.c.job_id == job.c.id)
        .join(manifest, manifest.c.version_id == member.c.version_id)
        .where(member.c.version_id == version_id, member.c.rehearsed == 0, job.c.sealed == 0)
        .order_by(member.c.seq, policy.c.seq)
    )
    return fetch_all(PolicyRow, connection, query)
