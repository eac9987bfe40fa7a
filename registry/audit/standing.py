"""The audit check that recomputes the caveats of held-out jobs from the stored rows and files.

A caveat is either a reason, which lowers a result's standing to exploratory, or a remark, which only warns.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from sqlalchemy import Connection

from registry.db.attempts.traces import get_read_sets_of_finished_jobs
from registry.db.seal import openings
from registry.db.seal.caveats import CaveatRow, list_caveat_rows
from registry.db.seal.openings import Clearance
from registry.db.seal.snapshots import SnapshotPhase, get_prior_openings, get_snapshot_hash
from registry.db.studies.jobs import get_version_job_ids
from registry.errors import CheckError
from registry.integrity.checks import Check, Problem, passes_check
from registry.model.caveats import RETROACTIVE_REASONS, SEPARATOR, Caveat, Reason, Remark
from registry.model.job_graph import JobSpec
from registry.model.version import Version
from registry.seal import snapshot_cache
from registry.seal.caveats import at_commit, at_opening
from registry.seal.caveats.retroactive import get_remark_facts
from registry.seal.caveats.split_history import compute_legacy_split_history
from registry.splits.overlap import missing_files
from registry.splits.overlap.comparison import create_split_comparer
from registry.store.store import Store
from registry.studies import versions

_CaveatEntry = tuple[str, bool, str]  # a caveat's kind, whether it is a reason, and its facts
_SNAPSHOT_CAVEAT_KINDS = (
    Reason.SNAPSHOT_LOST,
    Reason.CHANGED_AFTER_OPENING,
    Remark.CHANGED_AFTER_FREEZE,
    Remark.OUTSIDE_FREEZE,
)


def check_standing(connection: Connection, store: Store, version_ids: Collection[int]) -> Check:
    """Verify the standing of the jobs that use held-out data in the study versions `version_ids`.

    Each job's caveats (the facts that lower its standing, and warnings) are recomputed and compared with the
    stored ones. The returned `Check` lists the mismatches.
    """
    check = Check("Standing", "held-out jobs, with reasons and remarks recomputed")
    for version_id in openings.find_versions_with_opening_rows(connection, version_ids):
        if not passes_check(partial(_check_version, connection, store, version_id, check)):
            description = (
                f"the reasons and remarks of version {version_id} cannot be recomputed from its rows"
            )
            check.problems.append(Problem(description, versions=frozenset([version_id])))
    return check


def _check_version(connection: Connection, store: Store, version_id: int, check: Check) -> bool:
    version = versions.load_version(connection, version_id)
    try:
        mismatched = _find_mismatched_jobs(connection, store, version)
    except CheckError:  # the file check reports this study's damaged files
        check.skipped = "those that rest on a file that is missing or left out"
        return True
    check.count += sum(job.sealed for job in version.jobs)
    if mismatched:
        description = (
            f"the reasons or remarks of job {min(mismatched)} in {version.label} "
            "do not follow from the record"
        )
        check.problems.append(Problem(description, jobs=frozenset(mismatched)))
    return True


def _find_mismatched_jobs(connection: Connection, store: Store, version: Version) -> set[int]:
    ids = get_version_job_ids(connection, version.id)
    jobs = {ids[job.key]: job for job in version.jobs if job.sealed}
    clearances = openings.list_study_clearances(connection, version.study)
    stored = {clearance.job_id: clearance for clearance in clearances if clearance.version_id == version.id}
    earlier = (clearance for clearance in clearances if clearance.version_id < version.id)
    expected = {
        clearance.job_id: clearance
        for clearance in at_opening.inherit_clearances(earlier, version.protocol, version.id, jobs)
    }
    mismatched: set[int] = set()
    if (event := openings.get_opening_event_id(connection, version.id)) is not None:
        opened = {job_id: job for job_id, job in jobs.items() if job_id not in expected}
        texts, mismatched = _recompute_opening_caveats(connection, store, version, opened, event)
        expected |= {job_id: Clearance(job_id, version.id, version.id, texts[job_id]) for job_id in opened}
    return mismatched | {
        job_id for job_id in {*stored, *expected} if stored.get(job_id) != expected.get(job_id)
    }


def _recompute_opening_caveats(
    connection: Connection, store: Store, version: Version, jobs: dict[int, JobSpec], event: int
) -> tuple[dict[int, str | None], set[int]]:
    """Recompute the caveats of the jobs that an opening allowed to run, and find those stored incorrectly.

    A caveat is a warning, or a fact that lowers the standing of a job's results.

    Args:
        version: The study version that was opened.
        jobs: The jobs that the opening allowed to run on held-out data, by ID.
        event: The ID of the opening's ledger event.

    Returns:
        A pair. The first item maps each job ID to the expected text that explains why the job's results are
        exploratory, or to None if no text is expected. The caller compares it with the text stored at the
        opening. The second item is the set of IDs of the jobs whose stored caveats differ from the recomputed
        ones.
    """
    splits = {split for job in jobs.values() for split in job.exposed}
    rows = list_caveat_rows(connection, [version.id])
    if get_snapshot_hash(connection, version.id, SnapshotPhase.OPENING):
        context = _rebuild_opening_context(connection, store, version, splits, event, rows)
        if context.prior_openings != get_prior_openings(connection, version.id):
            return dict.fromkeys(jobs), set(jobs)
        texts: dict[int, str | None] = dict.fromkeys(jobs)
        opening_caveats = {job_id: context.list_caveats(job.exposed) for job_id, job in jobs.items()}
        assessed = list(jobs)
    else:
        texts, opening_caveats = _compute_reasons_0_1_0(connection, store, version, jobs, event), {}
        traced = get_read_sets_of_finished_jobs(connection)
        assessed = [job_id for job_id, job in jobs.items() if job.key in traced]

    stored = defaultdict(list)
    expected: dict[int, list[_CaveatEntry]] = defaultdict(list)
    for row in rows:
        # A retroactive reason can only lower a standing. `check_retroactive_reasons` finds missing ones.
        if not (row.kind in RETROACTIVE_REASONS and row.is_reason):
            stored[row.job_id].append((row.kind, row.is_reason, row.facts))
    lookup = snapshot_cache.make_snapshot_lookup(connection, store)
    for caveats_by_job in (
        opening_caveats,
        at_commit.compute_attempt_caveats(connection, lookup, version.id, assessed),
    ):
        for job_id, caveats in caveats_by_job.items():
            expected[job_id] += [(caveat.kind.value, caveat.is_reason, caveat.facts) for caveat in caveats]
    mismatched = {
        job_id for job_id in {*stored, *expected} if not _caveats_match(stored[job_id], expected[job_id])
    }
    reasons_by_job = {
        job_id: at_opening.add_seen_before_reason(text, version.protocol) for job_id, text in texts.items()
    }
    return reasons_by_job, mismatched


def _rebuild_opening_context(
    connection: Connection,
    store: Store,
    version: Version,
    splits: Collection[str],
    event: int,
    rows: Sequence[CaveatRow],
) -> at_opening.OpeningContext:
    """Reconstruct what was known about earlier uses of the held-out `splits` when `version` was opened.

    The audit needs the same information that determined the standing of results at the opening. So the result
    ignores stored files that were missing at that time, and ledger events that other processes wrote while
    the opening was being assessed.

    Args:
        event: The ID of the opening's ledger event.
        rows: The warnings that were stored for `version`. They identify the files and events to ignore.
    """
    unreadable_files = missing_files.parse_missing_files(
        str(get_remark_facts(rows, Remark.NOT_COMPARED).get("gaps", ""))
    )
    comparer = create_split_comparer(store, unreadable_files)
    if not (as_of := int(get_remark_facts(rows, Remark.OVERTAKEN).get("event", 0))):
        return at_opening.build_opening_context(connection, comparer, version, splits, event)
    context = at_opening.build_opening_context(connection, comparer, version, splits, min(as_of + 1, event))
    return replace(context, overtaken_after=as_of).copy_with_reloaded_data_reads(connection, version, event)


def _caveats_match(stored: list[_CaveatEntry], expected: list[_CaveatEntry]) -> bool:
    """Return whether the `stored` warnings on a job's results equal the recomputed `expected` ones.

    Some warnings are derived from a stored list of the hashes of the project's files. If `stored` says that
    this list was missing when the job's standing was determined, those warnings are not compared. The job
    keeps its lower standing even if the list has since been restored.
    """
    if any(kind == Reason.SNAPSHOT_LOST and is_reason for kind, is_reason, _ in stored):
        stored, expected = (
            [entry for entry in entries if entry[0] not in _SNAPSHOT_CAVEAT_KINDS]
            for entries in (stored, expected)
        )
    return stored == expected


def _compute_reasons_0_1_0(
    connection: Connection, store: Store, version: Version, jobs: dict[int, JobSpec], event: int
) -> dict[int, str | None]:
    """Recompute why each of `jobs` has exploratory standing, by the rules of Sealbook 0.1.0.

    Use it for a `version` whose opening was recorded by that release.

    Args:
        event: The ID of the opening's ledger event.

    Returns:
        The explanation for each job ID, or None for a job whose standing these rules do not lower.
    """
    splits = {split for job in jobs.values() for split in job.exposed}
    histories = {
        split: compute_legacy_split_history(connection, store, version.id, split, event) for split in splits
    }
    amended = [Caveat.from_facts(Reason.AMENDED)] * at_opening.has_earlier_opening(connection, version)
    texts = {}
    for job_id, job in jobs.items():
        counts = {
            Reason.OPENED_BEFORE: len({opening for split in job.exposed for opening in histories[split][0]}),
            Reason.IN_DEVELOPMENT: sum(histories[split][1] for split in job.exposed),
        }
        reasons = [*(Caveat.from_facts(kind, n=count) for kind, count in counts.items() if count), *amended]
        texts[job_id] = SEPARATOR.join(reason.text for reason in reasons) or None
    return texts
