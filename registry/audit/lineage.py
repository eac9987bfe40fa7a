"""The lineage of a result: the jobs, source, data and cost that produced it."""

import json
from collections import defaultdict
from dataclasses import dataclass

from sqlalchemy import Connection

from registry.db.outputs.results import ResultRow, list_result_rows_across_versions
from registry.db.outputs.rows import list_input_reads
from registry.db.reporting.lineage import LineageJob, list_finished_jobs, list_job_budget_reservations
from registry.db.seal.caveats import get_study_caveats
from registry.db.seal.claims import get_claim_caveats, list_claim_input_ids
from registry.db.studies.jobs import list_study_jobs, list_upstream_dependencies
from registry.db.studies.sources import get_source_file_hashes
from registry.db.studies.versions import StudyRow, get_study_row
from registry.errors import InputError
from registry.model.caveats import Caveat


@dataclass(frozen=True)
class Ancestor:
    """A finished job that contributed to a result, directly or through other jobs.

    Attributes:
        inputs: The IDs of the jobs that this job depends on, by stage name.
        splits: The name and hash of each data split that the job read.
        reads: Descriptions of the outputs that the job read from each input job, by that job's ID.
    """

    job: LineageJob
    inputs: dict[str, list[int]]
    splits: list[tuple[str, str]]
    reads: dict[int, list[str]]


@dataclass(frozen=True)
class Lineage:
    """The provenance of one result: the jobs that produced it, their source code, and their cost.

    Attributes:
        appearances: The result's row in each study version that includes it, newest first.
        caveats: For each of those versions by name, the warnings on the result and the facts that lower its
            standing.
        version: The newest of those versions.
        roots: A mapping from job ID to stage name for the jobs that directly recorded the result. If the
            result is a verdict, these are the jobs that recorded its scores.
        jobs: The jobs in `roots` and all their upstream jobs, by ID.
        sources: For each snapshot of source code that the jobs ran, the hashes of its files. The key is the
            snapshot's hash.
        attempts: The number of attempts of those jobs.
        reserved: The money that those attempts, including failed ones, reserved from each budget. The keys
            are budget names, and the values are millionths of a dollar.
    """

    appearances: list[ResultRow]
    caveats: dict[str, list[Caveat]]
    version: StudyRow
    roots: dict[int, str]
    jobs: dict[int, Ancestor]
    sources: dict[str, dict[str, str]]
    attempts: int
    reserved: dict[str, int]


def trace_lineage(connection: Connection, result_id: int, study: str | None = None) -> Lineage:
    """Return the jobs, source code and cost that produced the result or verdict with the ID `result_id`.

    Args:
        study: If set, consider the result only as it appears in this study. Studies can share a result.

    Raises:
        InputError: There is no such result.
    """
    rows = list_result_rows_across_versions(connection, result_id) if 0 < result_id < 2**63 else []
    appearances = [row for row in rows if study in (None, row.study)]
    if not appearances:
        location = f" in {study}" if study else ""
        raise InputError(f"There is no result {result_id}{location}. `sealbook results STUDY` shows the IDs.")
    claim_caveats = get_claim_caveats(connection, [result_id]).get(result_id)
    roots = [appearances[0].job_id] if claim_caveats is None else list_claim_input_ids(connection, result_id)
    links = list_upstream_dependencies(connection, roots)
    ids = {*roots, *(link.input_id for link in links)}
    finished = list_finished_jobs(connection, ids)
    jobs = {job.job_id: Ancestor(job, defaultdict(list), [], defaultdict(list)) for job in finished}
    for link in links:
        jobs[link.job_id].inputs[link.stage].append(link.input_id)
    for read in list_input_reads(connection, ids):
        reader = jobs[read.job_id]
        if read.input_id is None:
            reader.splits.append((read.name, json.loads(reader.job.context)["splits"][read.name]))
        else:
            reader.reads[read.input_id].append(f"{read.kind} {read.name}")

    sources = {
        source_sha256: get_source_file_hashes(connection, source_sha256)
        for source_sha256 in {job.source_sha256 for job in finished}
    }
    reservations = list_job_budget_reservations(connection, ids)
    reserved: dict[str, int] = defaultdict(int)
    for reservation in reservations:
        reserved[reservation.budget] += reservation.micros
    version = get_study_row(connection, appearances[0].study)
    caveats = {
        row.study: row.list_caveats(get_study_caveats(connection, row.study))
        if claim_caveats is None
        else claim_caveats
        for row in appearances
    }
    stage_by_job = (
        {job.job_id: job.stage for job in list_study_jobs(connection, version.study)}
        if claim_caveats is not None
        else {}
    )
    recorded_by = {job_id: stage_by_job.get(job_id, appearances[0].stage) for job_id in roots}
    attempts = sum(reservation.attempts for reservation in reservations)
    return Lineage(appearances, caveats, version, recorded_by, jobs, sources, attempts, reserved)
