"""Caveats: warnings that limit a held-out result as evidence.

There are two kinds. A `Reason` lowers the result's standing to exploratory. A `Remark` is only displayed with
the result.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from registry.formats.hashing import to_canonical_json

SEPARATOR = "; "
_MAX_LISTED_ITEMS = 5


class Reason(StrEnum):
    """A kind of caveat that makes a held-out result exploratory."""

    OPENED_BEFORE = "opened_before"
    IN_DEVELOPMENT = "in_development"
    SHARED_GROUPS = "shared_groups"
    TOO_EARLY = "too_early"
    AMENDED = "amended"
    SEEN_BEFORE = "seen_before"
    REVEALED = "revealed"
    CHECK_FAILED = "check_failed"
    CHANGED_AFTER_OPENING = "changed_after_opening"
    REMOVED_AFTER_OPENING = "removed_after_opening"
    SPLIT_UNREAD = "split_unread"
    CLAIM_AMENDED = "claim_amended"
    JOBS_DROPPED = "jobs_dropped"
    RECALLED = "recalled"
    SNAPSHOT_LOST = "snapshot_lost"
    RETROACTIVE_OPENED = "found_opened"
    RETROACTIVE_IN_DEVELOPMENT = "found_in_development"
    RETROACTIVE_CHANGED = "found_changed"


class Remark(StrEnum):
    """A kind of caveat (a warning shown with a result) that does not change the result's standing."""

    NEAR_DUPLICATES = "near_duplicates"
    FROZEN_ALIKE = "frozen_alike"
    REPEATED = "repeated"
    DIVERGED = "diverged"
    CHANGED_AFTER_FREEZE = "changed_after_freeze"
    OUTSIDE_FREEZE = "outside_freeze"
    FROM_REHEARSAL = "from_rehearsal"
    OUTDATED = "outdated"
    DATA_FILE = "data_file"
    SHARED_NAME = "shared_name"
    ONE_SEED = "one_seed"
    ONE_RUN = "one_run"
    DOMINANT_GROUP = "dominant_group"
    SMALL_CLASS = "small_class"
    FOREGONE = "foregone"
    UNFINISHED = "unfinished"
    WITHDRAWN = "withdrawn"
    NOT_COMPARED = "not_compared"
    OVERTAKEN = "overtaken"


CaveatKind = Reason | Remark
CAVEAT_KINDS: dict[str, CaveatKind] = {kind.value: kind for kind in (*Reason, *Remark)}

# For each reason that an opening can miss, the reason that is added when it is detected later.
RETROACTIVE_REASON_BY_REASON = {
    Reason.OPENED_BEFORE: Reason.RETROACTIVE_OPENED,
    Reason.RECALLED: Reason.RETROACTIVE_OPENED,
    Reason.IN_DEVELOPMENT: Reason.RETROACTIVE_IN_DEVELOPMENT,
    Reason.CHANGED_AFTER_OPENING: Reason.RETROACTIVE_CHANGED,
}
RETROACTIVE_REASONS = frozenset(RETROACTIVE_REASON_BY_REASON.values())

_CONFIRMATION_ADVICE = "Report it as exploratory, or confirm it on examples that were never opened."

# The text template and the advice of each kind. `{s}` is the plural ending that goes with `{n}`.
_TEMPLATES: dict[CaveatKind, tuple[str, str]] = {
    Reason.OPENED_BEFORE: ("examples opened {n} time{s} before", _CONFIRMATION_ADVICE),
    Reason.IN_DEVELOPMENT: (
        "{n} example{s} also in a development split",
        "`sealbook overlap STUDY` lists them. Before the opening, take them out of the held-out split.",
    ),
    Reason.SHARED_GROUPS: (
        '{n} of {total} held-out groups by "{column}" also in a development split',
        "`sealbook overlap STUDY` lists their examples. Before the opening, split by group.",
    ),
    Reason.TOO_EARLY: (
        '{n} held-out example{s} not later than all development examples by "{column}"',
        "`sealbook overlap STUDY` lists them. Before the opening, split at a point in time.",
    ),
    Reason.AMENDED: ("added or changed after opening", _CONFIRMATION_ADVICE),
    Reason.SEEN_BEFORE: ("declared seen_before: {how}", _CONFIRMATION_ADVICE),
    Reason.REVEALED: (
        "the output of an earlier attempt of {stages} was revealed",
        "Report it as exploratory. Next time, rehearse first, and retry without --reveal.",
    ),
    Reason.CHECK_FAILED: (
        "an earlier attempt of {stages} failed a check on held-out data",
        "Report it as exploratory. Next time, record the value and assert nothing about it.",
    ),
    Reason.CHANGED_AFTER_OPENING: (
        "{files} changed or appeared after the examples were opened",
        "Report it as exploratory. If jobs write such a file, list it under the stage's `ignore`.",
    ),
    Reason.REMOVED_AFTER_OPENING: (
        "an earlier attempt read {files}, removed before the retry",
        "Report it as exploratory. Next time, retry with the files as they were frozen.",
    ),
    Reason.SPLIT_UNREAD: (
        "no job behind it read the opened split {splits}",
        "Read the split with job.split, and look for a cache or another split that took its place.",
    ),
    Reason.CLAIM_AMENDED: ("the claim was added or changed after the opening", _CONFIRMATION_ADVICE),
    Reason.JOBS_DROPPED: (
        "an amendment removed or replaced jobs of {stages} that the claim rested on",
        _CONFIRMATION_ADVICE,
    ),
    Reason.RECALLED: (
        "examples opened {n} time{s} before, which the database had forgotten",
        _CONFIRMATION_ADVICE,
    ),
    Reason.SNAPSHOT_LOST: (
        "{files} may have changed after the examples were opened: a snapshot of the project was lost",
        "Report it as exploratory. Next time, open a study with its files as they were frozen.",
    ),
    Reason.RETROACTIVE_OPENED: (
        "examples opened before, as came to light after this opening",
        _CONFIRMATION_ADVICE,
    ),
    Reason.RETROACTIVE_IN_DEVELOPMENT: (
        "examples also in a development split, as came to light after this opening",
        "`sealbook overlap STUDY` lists them. Report it as exploratory.",
    ),
    Reason.RETROACTIVE_CHANGED: (
        "a file changed after another study opened the examples, as came to light after this opening",
        _CONFIRMATION_ADVICE,
    ),
    Remark.NOT_COMPARED: (
        "for lack of their files, the examples could not be fully compared with {splits}",
        "`sealbook repair` restores such files, and adds any reason that they show.",
    ),
    Remark.OVERTAKEN: (
        "what other studies recorded after event {event} was compared only after the opening",
        "If that had shown a reason, it would have been added. There is nothing to do.",
    ),
    Remark.NEAR_DUPLICATES: (
        "{n} held-out text{s} nearly the same as a development text",
        "`sealbook overlap STUDY` lists them. Take them out before the opening, or report their share.",
    ),
    Remark.FROZEN_ALIKE: (
        "also frozen on these examples: {studies}",
        "Each is another chance of a lucky result, so report them all.",
    ),
    Remark.REPEATED: (
        "{stages} took more than one attempt ({n} in all)",
        "`sealbook logs JOB_ID` says how each ended. Mention it if the evaluation is random.",
    ),
    Remark.DIVERGED: (
        "{n} job{s} of {stages} diverged",
        "Check that the result counts them as you intend, and report them.",
    ),
    Remark.CHANGED_AFTER_FREEZE: (
        "{files} changed or appeared between the freeze and the opening",
        "No example had been opened yet. If you published the freeze's hash, mention the change.",
    ),
    Remark.OUTSIDE_FREEZE: (
        "the freeze did not cover {files}",
        "List such files under the stage's `files`, so that a later freeze covers them.",
    ),
    Remark.FROM_REHEARSAL: (
        "a held-out job read {files}, which a rehearsal wrote",
        "Check that nothing computed from the stand-in split took the place of held-out data.",
    ),
    Remark.OUTDATED: (
        "a job read {files}, made from files that had changed since",
        "If that is a cache, delete it whenever its inputs change.",
    ),
    Remark.DATA_FILE: (
        "{stages} read the loader's data file {files} before the opening",
        "That file may hold the held-out examples. Read data with job.split.",
    ),
    Remark.SHARED_NAME: (
        '{n} results share the primary name "{name}"',
        "Nothing corrects for their number, so report them all. Claims are corrected.",
    ),
    Remark.ONE_SEED: (
        "with one seed, the interval covers examples only",
        "If training is random, another run may differ by more than this.",
    ),
    Remark.ONE_RUN: (
        'conditional on the one run of "{arm}"',
        "If that arm is random too, give it the same seeds as the other.",
    ),
    Remark.DOMINANT_GROUP: (
        "one group holds {percent}% of the examples",
        "The interval may be too narrow. More groups of a like size would mend that.",
    ),
    Remark.SMALL_CLASS: (
        "the rarer class has only {n} example{s}",
        "An AUC's interval may then be too narrow. A hundred or more would mend that.",
    ),
    Remark.FOREGONE: (
        "no data could lie on both sides of the margin {margin}",
        "These scores lie between 0 and 1, so write a margin of one point as 0.01.",
    ),
    Remark.UNFINISHED: (
        "held-out jobs of {stages} had not finished",
        "`sealbook run STUDY` finishes them, with --retry if they failed, and computes the claims again.",
    ),
    Remark.WITHDRAWN: (
        "the correction still counts {claims}, as first declared",
        "Report those too. The version that was first opened has their verdicts.",
    ),
}
# The reasons that a clearance holds as text: all those of Sealbook 0.1.0, and `seen_before`.
_REASON_TEXT_PATTERNS = {
    Reason.OPENED_BEFORE: r"examples opened (?P<n>\d+) times? before",
    Reason.IN_DEVELOPMENT: r"(?P<n>\d+) examples? also in a development split",
    Reason.AMENDED: r"added or changed after opening",
}


@dataclass(frozen=True)
class Caveat:
    """One warning that limits a held-out result as evidence.

    Attributes:
        kind: The type of warning. It selects the message template.
        facts: The values that were substituted into the template, as canonical JSON.
        text: The formatted message.
    """

    kind: CaveatKind
    facts: str  # the audit compares this and not `text`, which a later release may reword
    text: str

    @classmethod
    def from_facts(cls, kind: CaveatKind, **facts: int | str | list[str]) -> "Caveat":
        """Build a caveat (a warning on a result) by formatting the message template for `kind`.

        Args:
            kind: The type of warning.
            facts: The values for the template's placeholders. A list is joined with commas, and truncated if
                it is long.
        """
        formatted_facts = {
            name: format_truncated_list(value) if isinstance(value, list) else value
            for name, value in facts.items()
        }
        text = _TEMPLATES[kind][0].format(**formatted_facts, s="s" * (facts.get("n") != 1))
        return cls(kind, to_canonical_json(formatted_facts), text)

    @property
    def is_reason(self) -> bool:
        """Whether this caveat makes the result exploratory."""
        return isinstance(self.kind, Reason)

    def format_advice(self, study: str) -> str:
        """Return the text that tells the user what to do about this warning.

        Args:
            study: The study name to insert into any command that the text suggests.
        """
        return _TEMPLATES[self.kind][1].replace("STUDY", study)


def serialize_caveats(caveats: Iterable[Caveat]) -> str:
    """Return `caveats` as the canonical JSON that is stored."""
    return to_canonical_json([[caveat.kind.value, caveat.facts, caveat.text] for caveat in caveats])


def parse_caveats(stored: str) -> list[Caveat]:
    """Return the caveats in `stored`, the JSON from `serialize_caveats`."""
    return [Caveat(CAVEAT_KINDS[kind], facts, text) for kind, facts, text in json.loads(stored)]


def format_truncated_list(items: list[str]) -> str:
    """Join the first `_MAX_LISTED_ITEMS` of `items` with commas, and append "and N more" for the rest."""
    remaining_count = len(items) - _MAX_LISTED_ITEMS
    suffix = f" and {remaining_count:,} more" if remaining_count > 0 else ""
    return ", ".join(items[:_MAX_LISTED_ITEMS]) + suffix


def quote_names(names: Iterable[str]) -> list[str]:
    """Return the distinct `names`, sorted, each in double quotes."""
    return [f'"{name}"' for name in sorted(set(names))]


def parse_reason_text(text: str | None) -> list[Caveat]:
    """Parse `text`, a stored message that says why a held-out job's results are exploratory, into caveats.

    `text` comes from the database column `clearance.reasons`. None gives an empty list.
    """
    computed_text, seen_before_prefix, description = (text or "").partition(
        Caveat.from_facts(Reason.SEEN_BEFORE, how="").text
    )
    reasons = [
        Caveat.from_facts(kind, **{name: int(number) for name, number in match.groupdict().items()})
        for kind, pattern in _REASON_TEXT_PATTERNS.items()
        if (match := re.search(pattern, computed_text))
    ]
    return (
        [*reasons, Caveat.from_facts(Reason.SEEN_BEFORE, how=description)] if seen_before_prefix else reasons
    )
