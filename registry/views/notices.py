"""Grouping of the caveats (warnings about how results were obtained) into messages for display."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from registry.db.outputs.results import ResultRow
from registry.model.caveats import SEPARATOR, Caveat
from registry.views.claims import ClaimView

_MAX_LISTED_RESULT_IDS = 4


@dataclass(frozen=True)
class Notice:
    """A warning to display for a set of results, with advice on what to do about it.

    Attributes:
        is_reason: True if the text gives the reasons why these results have exploratory standing. False if it
            is a remark, a warning that does not change their standing.
        result_ids: The IDs of the results that the warning applies to.
    """

    is_reason: bool
    text: str
    advice: str
    result_ids: tuple[int, ...]

    @property
    def label(self) -> str:
        """The warning's prefix: "Exploratory" if it lowers a result's standing, and otherwise "Remark"."""
        return "Exploratory" if self.is_reason else "Remark"

    @property
    def line(self) -> str:
        """The warning as one line: "Exploratory: " or "Remark: ", followed by its text."""
        return f"{self.label}: {self.text}"


@dataclass(frozen=True)
class Footnotes:
    """The numbered warnings below a table of results, and the numbers that apply to each result."""

    notices: Sequence[Notice] = ()
    marks: Mapping[int, str] = field(default_factory=dict)  # such as "1, 3", by the ID of a result


def build_notices(
    results: Iterable[ResultRow],
    caveats_by_job: Mapping[int, Sequence[Caveat]],
    study: str,
    claims: Iterable[ClaimView] = (),
) -> list[Notice]:
    """Return the warnings to display for the `results` and `claims` of the study version `study`.

    Each warning appears once, with the IDs of the results that it applies to. Warnings that lower a result's
    standing come first.

    Args:
        caveats_by_job: The warnings about each held-out job, by job ID.
    """
    caveats_by_result = {claim.row.result_id: claim.caveats for claim in claims if claim.row.result_id}
    caveats_by_result |= {row.result_id: row.list_caveats(caveats_by_job) for row in results}
    result_ids_by_caveat: dict[Caveat, list[int]] = defaultdict(list)
    for result_id, caveats in caveats_by_result.items():
        for caveat in caveats:
            result_ids_by_caveat[caveat].append(result_id)
    return _group_caveats(result_ids_by_caveat, study)


def build_footnotes(notices: Sequence[Notice]) -> Footnotes:
    """Number `notices` from 1, and map each result ID to the numbers of the notices that apply to it."""
    numbers = defaultdict(list)
    for number, notice in enumerate(notices, start=1):
        for result_id in notice.result_ids:
            numbers[result_id].append(str(number))
    return Footnotes(
        notices, {result_id: ", ".join(result_numbers) for result_id, result_numbers in numbers.items()}
    )


def build_job_only_notices(
    results: Iterable[ResultRow],
    caveats_by_job: Mapping[int, Sequence[Caveat]],
    study: str,
    claims: Iterable[ClaimView],
) -> list[Notice]:
    """Return the warnings about held-out jobs that are not already displayed with a result or a claim.

    These warnings are needed because the SQL tables that a protocol declares may still show those jobs'
    outputs. A job's warning is omitted if any of `results` or `claims` has a warning of the same kind, so
    that the user does not see the same warning twice with different counts.

    Args:
        caveats_by_job: The warnings about each held-out job, by job ID.
        study: The name of the study version.
    """
    attached_kinds = {
        caveat.kind for job_id in {row.job_id for row in results} for caveat in caveats_by_job.get(job_id, ())
    }
    attached_kinds |= {caveat.kind for claim in claims for caveat in claim.caveats}
    return _group_caveats(
        {
            caveat: []
            for caveats in caveats_by_job.values()
            for caveat in caveats
            if caveat.kind not in attached_kinds
        },
        study,
    )


def format_result_ids(ids: Sequence[int]) -> str:
    """Format the first few result `ids` and count the rest, as in "#1, #2, #3, #4 and 7 more"."""
    omitted_count = len(ids) - _MAX_LISTED_RESULT_IDS
    return ", ".join(f"#{n}" for n in ids[:_MAX_LISTED_RESULT_IDS]) + (
        f" and {omitted_count:,} more" if omitted_count > 0 else ""
    )


def _group_caveats(result_ids_by_caveat: Mapping[Caveat, Sequence[int]], study: str) -> list[Notice]:
    reasons: dict[tuple[int, ...], list[Caveat]] = defaultdict(list)
    remarks = []
    for caveat, ids in result_ids_by_caveat.items():
        if caveat.is_reason:
            reasons[tuple(ids)].append(caveat)
        else:
            remarks.append(_build_notice([caveat], ids, study))
    return [*(_build_notice(caveats, ids, study) for ids, caveats in reasons.items()), *remarks]


def _build_notice(caveats: Sequence[Caveat], result_ids: Sequence[int], study: str) -> Notice:
    advice = " ".join(dict.fromkeys(caveat.format_advice(study) for caveat in caveats))
    text = SEPARATOR.join(caveat.text for caveat in caveats)
    return Notice(caveats[0].is_reason, text, advice, tuple(result_ids))
