"""Computes the caveats of held-out results that the ledger already determines at their opening.

A caveat is either a reason, which makes a result exploratory, or a remark, which is only informational.
`at_commit` adds the caveats that arise while the held-out jobs run. The `results` view derives a result's
standing from its reasons, and from the names that the opened version declared as primary.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from sqlalchemy import Connection

from registry.db.attempts.attempt_history import StageRead, list_data_file_reads
from registry.db.seal.openings import Clearance, list_study_openings
from registry.db.seal.recovered_openings import list_recovered_splits
from registry.model.caveats import SEPARATOR, Caveat, Reason, Remark, parse_reason_text, quote_names
from registry.model.protocol import DataSpec, Protocol
from registry.model.version import Version
from registry.seal.caveats.split_history import SplitHistory, build_split_history, format_split_names
from registry.splits.overlap import missing_files
from registry.splits.overlap.comparison import SplitComparer


@dataclass(frozen=True)
class OpeningContext:
    """The facts about earlier use of held-out data that determine the standing of an opening's results.

    Attributes:
        data: The protocol's `[data]` section.
        histories: Where each split's examples occur elsewhere in the registry, by split name.
        amended: Whether the study was opened before, and has changed since.
        data_reads: The cases in which a stage directly read a file that the study's data loader also reads.
        not_compared: A notice that names any other splits that could not be fully compared with the held-out
            splits, because their stored files were missing.
        overtaken_after: Set only if concurrent ledger events arrived too late to be taken into account. It is
            the ID of the last event that was taken into account.
    """

    data: DataSpec
    histories: dict[str, SplitHistory]
    amended: bool
    data_reads: list[StageRead]
    not_compared: Caveat | None
    overtaken_after: int | None = None

    def list_caveats(self, splits: Iterable[str]) -> list[Caveat]:
        """Return the caveats (qualifications, such as leakage) of a job that uses the held-out `splits`.

        The protocol's own `seen_before` declaration of earlier use is not included. It is stored separately,
        in the row that permits the job to run.
        """
        histories = [self.histories[split] for split in splits]
        opening_count = len({event for history in histories for event in history.before_freeze})
        caveats = [Caveat.from_facts(Reason.OPENED_BEFORE, n=opening_count)] if opening_count else []
        if count := len({event for history in histories for event in history.recalled}):
            caveats.append(Caveat.from_facts(Reason.RECALLED, n=count))
        if count := sum(history.in_development for history in histories):
            caveats.append(Caveat.from_facts(Reason.IN_DEVELOPMENT, n=count))
        if count := sum(history.shared_groups for history in histories):
            total = sum(history.groups for history in histories)
            caveats.append(
                Caveat.from_facts(Reason.SHARED_GROUPS, n=count, total=total, column=str(self.data.group))
            )
        if count := sum(history.too_early for history in histories):
            caveats.append(Caveat.from_facts(Reason.TOO_EARLY, n=count, column=str(self.data.time)))
        if self.amended:
            caveats.append(Caveat.from_facts(Reason.AMENDED))
        if count := sum(history.near_duplicates for history in histories):
            caveats.append(Caveat.from_facts(Remark.NEAR_DUPLICATES, n=count))
        if studies := sorted({study for history in histories for study in history.frozen_alike}):
            caveats.append(Caveat.from_facts(Remark.FROZEN_ALIKE, studies=studies))
        if reads := self.data_reads:
            stages, files = quote_names(read.stage for read in reads), sorted({read.path for read in reads})
            caveats.append(Caveat.from_facts(Remark.DATA_FILE, stages=stages, files=files))
        if self.not_compared:
            caveats.append(self.not_compared)
        if self.overtaken_after:
            caveats.append(Caveat.from_facts(Remark.OVERTAKEN, event=self.overtaken_after))
        return caveats

    def copy_with_reloaded_data_reads(
        self, connection: Connection, version: Version, before: int | None = None
    ) -> "OpeningContext":
        """Return a copy of this context with `data_reads` reloaded from the database.

        `data_reads` lists the cases in which a stage of `version`'s study directly read one of the data
        loader's files. A rehearsal that has ended since this context was built may have added some.

        Args:
            before: If set, only ledger events with lower IDs count.
        """
        return replace(self, data_reads=list_data_file_reads(connection, version.study, before))

    @property
    def prior_openings(self) -> dict[str, set[int]]:
        """For each split with examples that were opened before, the IDs of the versions that opened them."""
        return {
            split: set(history.openings.values())
            for split, history in self.histories.items()
            if history.openings
        }


def build_opening_context(
    connection: Connection,
    overlaps: SplitComparer,
    version: Version,
    splits: Iterable[str],
    before: int | None = None,
) -> OpeningContext:
    """Collect the facts about earlier use of the held-out `splits` that an opening of `version` records.

    Each split is compared with the other splits in the registry.

    Args:
        overlaps: Performs and caches the comparisons.
        before: If set, only ledger events with lower IDs count.
    """
    assert version.protocol.data, "only a study with data has held-out splits"
    names, known_missing_files = sorted(splits), None
    # If a missing file is discovered partway, start over with it known, as the audit will when it recomputes.
    while known_missing_files != overlaps.missing_files:
        known_missing_files = dict(overlaps.missing_files)
        histories = {
            split: build_split_history(connection, overlaps, version, split, before) for split in names
        }
    not_compared = None
    if uncompared := [other for history in histories.values() for other in history.uncompared]:
        missing_files_text = missing_files.format_missing_files(overlaps.missing_files)
        not_compared = Caveat.from_facts(
            Remark.NOT_COMPARED, splits=format_split_names(connection, uncompared), gaps=missing_files_text
        )
    # A study whose opening was recovered after a rollback counts as amended if it now opens other examples.
    recovered_events = {
        row.event_sha256 for row in list_recovered_splits(connection, before) if row.study == version.study
    }
    has_switched_examples = any(recovered_events - history.recalled for history in histories.values())
    return OpeningContext(
        version.protocol.data,
        histories,
        amended=has_earlier_opening(connection, version) or has_switched_examples,
        data_reads=list_data_file_reads(connection, version.study, before),
        not_compared=not_compared,
    )


def has_earlier_opening(connection: Connection, version: Version) -> bool:
    """Return whether a lower-numbered version of the same study as `version` was opened.

    Only a study's latest version can be opened, so such an opening always precedes that of `version`.
    """
    return any(opening.version < version.number for opening in list_study_openings(connection, version.study))


def inherit_clearances(
    earlier_clearances: Iterable[Clearance], protocol: Protocol, version_id: int, job_ids: Iterable[int]
) -> list[Clearance]:
    """Return clearances that let a new study version reuse held-out jobs that were already opened.

    A clearance is a database row that permits one study version to run and show one held-out job. The latest
    clearance of each job is copied, so the job's results keep their standing.

    Args:
        earlier_clearances: The study's existing clearances, oldest first.
        protocol: The new version's protocol. If it declares that the held-out data was used before
            (`data.seen_before`), that declaration is added to the copies.
        version_id: The ID of the new version.
        job_ids: The new version's jobs. Those without an earlier clearance are skipped.
    """
    latest = {clearance.job_id: clearance for clearance in earlier_clearances}
    return [
        replace(previous, version_id=version_id, reasons=add_seen_before_reason(previous.reasons, protocol))
        for job_id in job_ids
        if (previous := latest.get(job_id))
    ]


def add_seen_before_reason(reasons: str | None, protocol: Protocol) -> str | None:
    """Return `reasons` extended with the protocol's declaration that its held-out data was used before.

    `reasons` is returned unchanged if it already contains such a declaration, or if `protocol` does not make
    one with the key `data.seen_before`.

    Args:
        reasons: The text that lists why a held-out job's results are exploratory, or None.
    """
    is_declared = any(reason.kind is Reason.SEEN_BEFORE for reason in parse_reason_text(reasons))
    if is_declared or not (protocol.data and protocol.data.seen_before):
        return reasons
    declaration = Caveat.from_facts(Reason.SEEN_BEFORE, how=protocol.data.seen_before)
    return SEPARATOR.join(filter(None, [reasons, declaration.text]))
