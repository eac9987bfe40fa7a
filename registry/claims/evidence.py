"""Loads the data from which verdicts are computed, as it was at a given ledger event."""

import json
from dataclasses import dataclass

from sqlalchemy import Connection

from registry.db.seal.caveats import get_caveats_at_event, get_last_caveat_event
from registry.db.seal.claims import (
    EvaluationJob,
    ScoreRow,
    list_held_out_jobs,
    list_opened_version_ids,
    list_rehearsed_jobs,
    list_scores_for_claims,
)
from registry.db.studies.versions import SplitRow, get_version_splits
from registry.model.caveats import RETROACTIVE_REASONS, Caveat, Remark
from registry.model.version import Version


@dataclass(frozen=True)
class Evidence:
    """The data from which a study version's verdicts are computed, as it was at one ledger event.

    Attributes:
        jobs: The jobs that evaluate on held-out data, or their rehearsals, by ID.
        scores: The rows that describe the per-example scores of the finished jobs.
        caveats: The warnings and the facts that lower a job's standing, by job ID.
        splits: The version's data splits, by name.
        stand_ins: For a rehearsal, the name of the development split that replaces each held-out split.
            Otherwise it is empty.
        last_reassessment: The ID of the last ledger event that lowered a job's standing after the opening.
    """

    version: Version
    jobs: dict[int, EvaluationJob]
    scores: list[ScoreRow]
    caveats: dict[int, list[Caveat]]
    splits: dict[str, SplitRow]
    stand_ins: dict[str, str]
    last_reassessment: int = 0

    @property
    def newest_event(self) -> int:
        """The ID of the latest ledger event that changed this evidence.

        Such an event permitted one of the jobs to run, finished one, or lowered the standing of one.
        """
        events = (event or 0 for job in self.jobs.values() for event in (job.admitted, job.finished))
        return max(self.last_reassessment, *events)

    @property
    def has_divergence(self) -> bool:
        """Whether any of the jobs has a caveat saying that a training run diverged."""
        return any(
            caveat.kind is Remark.DIVERGED for job_caveats in self.caveats.values() for caveat in job_caveats
        )

    def get_scored_split(self, held_out: str) -> SplitRow:
        """Return the data split that the jobs scored when they asked for the split named `held_out`.

        In a rehearsal, this is the development split that replaces it. Otherwise it is the held-out split
        itself.
        """
        return self.splits[self.stand_ins.get(held_out, held_out)]

    def list_admitted_jobs(self, held_out: str) -> list[EvaluationJob]:
        """Return the jobs that this study version is permitted to run on the held-out split named `held_out`.

        If an amendment has removed all of those jobs, return the permitted jobs of every split instead.
        """
        admitted = [job for job in self.jobs.values() if job.admitted]
        return [job for job in admitted if held_out in json.loads(job.context)["exposed"]] or admitted


def is_admitted_and_finished(job: EvaluationJob) -> bool:
    """Return whether `job` has finished and is admitted.

    A job is admitted once the study version for which `job` was loaded has permission to use it. Studies
    share identical jobs, so another study may finish a job before it is admitted for this one.
    """
    return bool(job.admitted and job.finished)


def load_evidence(connection: Connection, version: Version, as_of: int) -> Evidence | None:
    """Load the jobs and scores that determine the verdicts of `version`, as of the ledger event `as_of`.

    Return None if the version had had neither a rehearsal nor an opening by that event.
    """
    jobs: list[EvaluationJob] = []
    if version.id not in list_opened_version_ids(connection, version.study, as_of):
        jobs = list_rehearsed_jobs(connection, version.id, as_of)
    stand_ins = {
        held_out: stand_in
        for job in jobs
        for held_out, stand_in in json.loads(job.context)["stand_ins"].items()
    }
    jobs = jobs or list_held_out_jobs(connection, version.id, as_of)
    if not any(job.admitted for job in jobs):
        return None
    return Evidence(
        version,
        {job.id: job for job in jobs},
        list_scores_for_claims(connection, [job.id for job in jobs if is_admitted_and_finished(job)]),
        {} if stand_ins else get_caveats_at_event(connection, version.id, as_of),
        get_version_splits(connection, version.id),
        stand_ins,
        get_last_caveat_event(connection, version.id, RETROACTIVE_REASONS, as_of + 1),
    )
