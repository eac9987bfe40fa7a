"""Computes the caveats that follow from how a held-out job and its upstream jobs were run.

A caveat qualifies a result: for example, the job read a file that changed after the opening. These caveats
are recorded once the job has finished and an opening covers it. Their inputs cannot change after that, so
`sealbook audit` can recompute them at any later time.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from functools import cache
from typing import Any

from sqlalchemy import Connection

from registry.db.attempts.attempt_history import (
    EndedAttempt,
    get_ended_attempt,
    list_authorizing_version_ids,
    list_ended_attempts,
)
from registry.db.attempts.looks import RecordedLook, list_job_looks
from registry.db.attempts.traces import TracedRead, get_attempt_traces, list_file_reads
from registry.db.outputs.rows import get_read_splits_by_job
from registry.db.seal.caveats import record_caveats
from registry.db.seal.recovered_openings import RecoveredLook, iter_recovered_looks
from registry.db.seal.snapshots import SnapshotPhase, get_prior_openings
from registry.db.studies.jobs import list_upstream_dependencies
from registry.handle import Registry
from registry.model.caveats import Caveat, CaveatKind, Reason, Remark, quote_names
from registry.model.project import ATTEMPT_OUTPUT_READ_KINDS, DIRECT_READ_KINDS, ReadKind
from registry.model.states import FINISHED_STATUSES, LookKind, Status
from registry.seal.snapshot_cache import SnapshotCache, SnapshotLookup

_REASON_BY_LOOK_KIND = {LookKind.REVEAL: Reason.REVEALED, LookKind.CHECK: Reason.CHECK_FAILED}
_FILE_CAVEAT_KINDS = (
    Reason.CHANGED_AFTER_OPENING,
    Reason.REMOVED_AFTER_OPENING,
    Reason.SNAPSHOT_LOST,
    Remark.CHANGED_AFTER_FREEZE,
    Remark.OUTSIDE_FREEZE,
    Remark.FROM_REHEARSAL,
    Remark.OUTDATED,
)


def commit_held_out_job(
    registry: Registry, subject: str, job_id: int, commit: Callable[[Connection], bool]
) -> None:
    """Commit a held-out job's outputs, and the caveats that qualify its results, in one transaction.

    Files that the caveats depend on are fetched beforehand, so the transaction does not read the file store.

    Args:
        subject: Describes the job in the ledger event.
        commit: A function that writes the job's rows, and returns False if they were already written. It may
            be called more than once.
    """
    snapshot_cache = SnapshotCache(registry)
    version_ids = registry.db.read_with_retry(
        lambda connection: list_authorizing_version_ids(connection, job_id)
    )
    snapshot_cache.prefetch_snapshots(
        (version_id, phase) for version_id in version_ids for phase in SnapshotPhase
    )

    def commit_job_with_caveats(connection: Connection) -> None:
        if commit(connection):
            for version_id in list_authorizing_version_ids(connection, job_id):
                caveats_by_job = compute_attempt_caveats(
                    connection, snapshot_cache.get_snapshots, version_id, [job_id]
                )
                record_caveats(connection, subject, version_id, caveats_by_job)

    snapshot_cache.run_transaction(commit_job_with_caveats)


def compute_attempt_caveats(
    connection: Connection,
    snapshot_lookup: SnapshotLookup,
    version_id: int,
    job_ids: Collection[int],
    prior_versions: Mapping[str, set[int]] | None = None,
) -> dict[int, list[Caveat]]:
    """Return the caveats that arise from how the held-out jobs `job_ids` were run, by job ID.

    A caveat is a qualification of a result: for example, the job read a file that changed after the opening.
    Only finished jobs are included.

    Args:
        snapshot_lookup: Returns the hashes that the project's files had at a version's freeze or opening.
        version_id: The study version whose opening permitted the jobs to run.
        prior_versions: For each held-out split, the IDs of the study versions that had already opened some of
            its examples. If None, the IDs that were recorded with the opening are used.
    """
    analyzer = _AttemptAnalyzer(connection, snapshot_lookup, version_id, job_ids, prior_versions)
    return {
        job_id: list(analyzer.iter_caveats(job_id))
        for job_id in job_ids
        if job_id in analyzer.finished_attempts
    }


class _AttemptAnalyzer:
    """Finds problems in the attempts, looks and file reads of held-out jobs and their upstream jobs.

    Query results are cached, since most jobs share their upstream jobs and files.
    """

    def __init__(
        self,
        connection: Connection,
        snapshot_lookup: SnapshotLookup,
        version_id: int,
        job_ids: Collection[int],
        prior_versions: Mapping[str, set[int]] | None,
    ) -> None:
        self._connection, self._version_id = connection, version_id
        self._inputs: dict[int, list[int]] = defaultdict(list)
        for link in list_upstream_dependencies(connection, job_ids):
            self._inputs[link.job_id].append(link.input_id)
        jobs = {*job_ids, *(job_id for inputs in self._inputs.values() for job_id in inputs)}
        attempts = list_ended_attempts(connection, jobs)
        self.finished_attempts = {
            attempt.job_id: attempt for attempt in attempts if attempt.status in FINISHED_STATUSES
        }
        self._held_out_attempts: dict[int, list[EndedAttempt]] = defaultdict(list)
        for attempt in attempts:
            if attempt.sealed:
                self._held_out_attempts[attempt.job_id].append(attempt)
        self._traces = dict(get_attempt_traces(connection, [attempt.id for attempt in attempts]))
        self._looks: list[RecordedLook | RecoveredLook] = [
            *list_job_looks(connection, self._held_out_attempts),
            *iter_recovered_looks(connection),
        ]
        self._readings = get_read_splits_by_job(connection, self._held_out_attempts)
        # Most of the jobs share their ancestors and their files.
        self._get_lineage = cache(self._find_job_and_ancestors)
        self._get_file_caveats = cache(self._find_file_caveats)
        self._get_unfrozen_reads = cache(self._find_unfrozen_reads)
        self._get_read_set = cache(
            lambda read_set, read_kinds: list_file_reads(connection, read_set, read_kinds)
        )
        self._get_writer = cache(self._load_writer)
        self._get_snapshots = cache(lambda *keys: snapshot_lookup(keys))
        self._get_prior_versions = cache(lambda: prior_versions or get_prior_openings(connection, version_id))

    def iter_caveats(self, job_id: int) -> Iterator[Caveat]:
        lineage = [self.finished_attempts[ancestor] for ancestor in self._get_lineage(job_id)]
        held_out = {attempt.job_id: attempt for attempt in lineage if attempt.sealed}
        for kind, reason in _REASON_BY_LOOK_KIND.items():
            if stages := quote_names(
                held_out[look.job_id].stage
                for look in self._looks
                if look.kind is kind and look.job_id in held_out and look.event < held_out[look.job_id].ended
            ):
                yield Caveat.from_facts(reason, stages=stages)
        opened = {digest for attempt in held_out.values() for digest in _list_opened_split_hashes(attempt)}
        if all(opened.isdisjoint(self._get_splits_read(attempt)) for attempt in held_out.values()):
            yield Caveat.from_facts(
                Reason.SPLIT_UNREAD,
                splits=quote_names(_parse_context(self.finished_attempts[job_id])["exposed"]),
            )
        files = [file_caveat for attempt in lineage for file_caveat in self._get_file_caveats(attempt)]
        for caveat_kind in _FILE_CAVEAT_KINDS:
            if paths := sorted({path for kind, path in files if kind is caveat_kind}):
                yield Caveat.from_facts(caveat_kind, files=paths)
        if repeated := [
            job_attempts
            for held_out_id in held_out
            if len(job_attempts := self._held_out_attempts[held_out_id]) > 1
        ]:
            stages = quote_names(job_attempts[-1].stage for job_attempts in repeated)
            yield Caveat.from_facts(Remark.REPEATED, stages=stages, n=sum(map(len, repeated)))
        if diverged := [attempt.stage for attempt in lineage if attempt.status is Status.DIVERGED]:
            yield Caveat.from_facts(Remark.DIVERGED, n=len(diverged), stages=quote_names(diverged))

    def _find_job_and_ancestors(self, job_id: int) -> frozenset[int]:
        return frozenset([job_id]).union(*map(self._get_lineage, self._inputs[job_id]))

    def _load_writer(self, attempt_id: int) -> EndedAttempt:
        self._traces |= get_attempt_traces(self._connection, [attempt_id])
        return get_ended_attempt(self._connection, attempt_id)

    def _list_reads(self, attempt_id: int, read_kinds: tuple[ReadKind, ...]) -> list[TracedRead]:
        row = self._traces.get(attempt_id)
        return self._get_read_set(row.read_set, read_kinds) if row and row.read_set else []

    def _list_transitive_writers(self, attempt: EndedAttempt) -> list[EndedAttempt]:
        """Return the attempts that wrote the files that `attempt` read, and recursively their writers."""
        queue, seen = [attempt], {attempt.id}
        for reader in queue:
            ids = {
                read.writer_id
                for read in self._list_reads(reader.id, ATTEMPT_OUTPUT_READ_KINDS)
                if read.writer_id
            } - seen
            seen |= ids
            queue += map(self._get_writer, ids)
        return queue[1:]

    def _get_splits_read(self, attempt: EndedAttempt) -> set[str]:
        """Return the hashes of the held-out splits that `attempt` read, directly or indirectly.

        A split is read indirectly if an attempt that wrote one of the input files read it, recursively.
        """
        split_hashes = set()
        for reader in (attempt, *self._list_transitive_writers(attempt)):
            row = self._traces.get(reader.id)
            names = json.loads(row.splits) if row else self._readings.get(reader.job_id, ())
            split_hashes |= {_parse_context(reader)["splits"][name] for name in names}
        return split_hashes

    def _find_file_caveats(self, attempt: EndedAttempt) -> list[tuple[CaveatKind, str]]:
        """Return a (kind of problem, path) pair for each problematic file that `attempt` read.

        Examples are a file that changed after the opening, and one that a rehearsal wrote.
        """
        file_caveats: list[tuple[CaveatKind, str]] = []
        for read in self._list_reads(
            attempt.id, ATTEMPT_OUTPUT_READ_KINDS if attempt.sealed else (ReadKind.OUTDATED,)
        ):
            if read.how is ReadKind.OUTDATED:
                file_caveats.append((Remark.OUTDATED, read.path))
            if (
                attempt.sealed
                and read.writer_id
                and "stand_ins" in _parse_context(self._get_writer(read.writer_id))
            ):
                file_caveats.append((Remark.FROM_REHEARSAL, read.path))
        if attempt.sealed:
            removed = self._list_reads(attempt.id, (ReadKind.REMOVED,))
            file_caveats += [(Reason.REMOVED_AFTER_OPENING, read.path) for read in removed]
            file_caveats += self._classify_unfrozen_reads(attempt, self._get_unfrozen_reads(attempt.id))
            # A cache file inherits the reasons of the files that it was built from, even if those were
            # restored since.
            related_writers = [
                writer
                for writer in self._list_transitive_writers(attempt)
                if _shares_held_out_examples(writer, attempt)
            ]
            inherited = self._classify_unfrozen_reads(
                attempt, [read for writer in related_writers for read in self._get_unfrozen_reads(writer.id)]
            )
            file_caveats += [(kind, path) for kind, path in inherited if isinstance(kind, Reason)]
        return file_caveats

    def _find_unfrozen_reads(self, attempt_id: int) -> list[TracedRead]:
        if not (reads := self._list_reads(attempt_id, DIRECT_READ_KINDS)):
            return []
        (frozen,) = self._get_snapshots((self._version_id, SnapshotPhase.FREEZE))
        return [read for read in reads if not (frozen and frozen.has_file(read.path, read.sha256))]

    def _classify_unfrozen_reads(
        self, attempt: EndedAttempt, reads: list[TracedRead]
    ) -> Iterator[tuple[CaveatKind, str]]:
        """Yield a (kind of problem, path) pair for each file in `reads`.

        The kind is one of four: the file changed after the opening, it changed between the freeze and the
        opening, the freeze did not cover it, or the file hashes recorded at a freeze or opening are lost.

        Args:
            reads: Files whose content does not match a hash recorded at the freeze. They were read by
                `attempt`, or by an attempt that wrote one of its direct or indirect inputs.
        """
        if not reads:
            return
        frozen, opened = self._get_snapshots(*((self._version_id, phase) for phase in SnapshotPhase))
        if not (frozen and opened):
            yield from ((Reason.SNAPSHOT_LOST, read.path) for read in reads)
            return
        prior = {
            version
            for split in _parse_context(attempt)["exposed"]
            for version in self._get_prior_versions().get(split, ())
        }
        digests_by_path = defaultdict(set)
        for other in self._held_out_attempts[attempt.job_id]:
            for read in self._list_reads(other.id, DIRECT_READ_KINDS):
                digests_by_path[read.path].add(read.sha256)
        replaced = digests_by_path.keys() - {
            read.path for read in self._list_reads(attempt.id, DIRECT_READ_KINDS)
        }
        for path, digest, *_ in reads:
            if frozen.has_file(path, digest) is not None:
                openings = [
                    opened,
                    *self._get_snapshots(
                        *((version_id, SnapshotPhase.OPENING) for version_id in sorted(prior))
                    ),
                ]
                if any(snapshot and not snapshot.has_file(path, digest) for snapshot in openings):
                    yield Reason.CHANGED_AFTER_OPENING, path
                else:
                    yield Remark.CHANGED_AFTER_FREEZE if all(openings) else Reason.SNAPSHOT_LOST, path
            elif (
                opened.has_file(path, digest) is False
                or len(digests_by_path[path]) > 1
                or _is_in_other_checkout(path, replaced)
            ):
                yield Reason.CHANGED_AFTER_OPENING, path
            else:
                yield Remark.OUTSIDE_FREEZE, path


def _parse_context(attempt: EndedAttempt) -> dict[str, Any]:
    return dict(json.loads(attempt.context))


def _is_in_other_checkout(path: str, names: Set[str]) -> bool:
    """Return whether `path` appears to be a project file's counterpart in another copy of the project.

    For example, "../copy/config.yaml" is a counterpart of "config.yaml".

    Args:
        path: A path relative to the project's root.
        names: The paths of the project files to compare with, also relative to the root.
    """
    parts = path.split("/")
    return parts[0] == ".." and any("/".join(parts[index:]) in names for index in range(1, len(parts)))


def _shares_held_out_examples(writer: EndedAttempt, reader: EndedAttempt) -> bool:
    if not writer.sealed:
        return False
    return writer.job_id == reader.job_id or not set(_list_opened_split_hashes(writer)).isdisjoint(
        _list_opened_split_hashes(reader)
    )


def _list_opened_split_hashes(attempt: EndedAttempt) -> list[str]:
    """Return the hashes of the splits that the job of `attempt` opens."""
    context = _parse_context(attempt)
    return [context["splits"][name] for name in context.get("opens", ())]
