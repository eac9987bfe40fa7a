"""The history of a study: its versions, the state of its splits, and the decision policies that it froze."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy import Connection

from registry.audit.remarks import list_missing_primary_results
from registry.db.outputs.results import ResultRow, list_study_results
from registry.db.seal.claims import ClaimRow
from registry.db.seal.openings import get_unauthorized_job_keys, list_opened_splits, list_study_openings
from registry.db.seal.policies import PolicyRow, list_frozen_policies
from registry.db.seal.recovered_openings import list_recovered_records_for_versions, list_recovered_splits
from registry.db.studies.versions import (
    SplitRow,
    StudyRow,
    get_version_splits,
    list_development_splits,
    list_study_rows,
    list_version_names,
)
from registry.display import format_estimate, format_interval, format_labels
from registry.integrity.rollback_detection import group_by_event
from registry.model import risks
from registry.model.protocol import Protocol
from registry.model.states import Standing, Verdict
from registry.model.version import Version, VersionName
from registry.registration import changes
from registry.studies import versions
from registry.views.claims import list_claim_views
from registry.views.labels import build_distinct_labels

_MAX_INLINE_SPEC_LENGTH = 160  # a longer policy spec is summarized, and expands on request
_LINE_WIDTH = 80
_DIGITS = 4


@dataclass(frozen=True)
class TimelineFinding:
    """A claim or a main (primary) result of an opened study version, as shown in the study's history."""

    name: str  # followed by a result's labels, or a claim's `says` text
    value: str  # the estimate and its interval, or why there is none
    verdict: Verdict | None = None
    standing: Standing | None = None
    result_id: int | None = None


@dataclass(frozen=True)
class TimelineEntry:
    """One event in a study's history, such as a registration, a freeze or an opening."""

    title: str
    timestamp: str | None  # None if it has not happened
    detail: str
    study: VersionName
    changes: list[str] = field(default_factory=list)  # since the version before, or the freeze before
    findings: list[TimelineFinding] = field(default_factory=list)  # set only on a version's last event
    amendment: str | None = None  # the reason for this version, if it is an amendment


@dataclass(frozen=True)
class SplitState:
    """A data split's size, whether it is held out, and whether it is still unopened (`sealed`)."""

    name: str
    examples: int
    held_out: bool
    sealed: bool  # it is held out, and no version of this study has opened or developed on the same data
    state: str  # a description for display


@dataclass(frozen=True)
class FrozenChoice:
    """A policy (a decision rule that a job chose on development data) that was fixed by a version's freeze.

    Attributes:
        spec: The policy's definition, as the JSON value that the job recorded.
    """

    name: str
    stage: str
    job_id: int
    label: str  # `key=value` pairs that distinguish it from other policies of the same name
    spec: Any

    @property
    def summary(self) -> str:
        """The policy's definition `spec` on one line.

        If `spec` is large, its long lists and objects are replaced by their item counts.
        """
        if not isinstance(self.spec, dict) or not self.spec:
            return _abbreviate_value(self.spec) if self.is_large else _to_json(self.spec)
        format_value = _abbreviate_value if self.is_large else _to_json
        line = ", ".join(f"{key} = {format_value(value)}" for key, value in self.spec.items())
        return line if len(line) <= 2 * _MAX_INLINE_SPEC_LENGTH else f"{line[: 2 * _MAX_INLINE_SPEC_LENGTH]}…"

    @property
    def guarantee(self) -> str | None:
        """A sentence with the statistical bounds on this decision rule's loss, or None if it was not tested.

        If the test certified no candidate rule, the sentence says that this rule is the fallback.
        """
        is_certified = isinstance(self.spec, dict) and "certificate" in self.spec
        return risks.describe_guarantee(self.spec["certificate"]) if is_certified else None

    @property
    def is_large(self) -> bool:
        """Whether the JSON of the policy's definition `spec` is too long to display inline."""
        return len(_to_json(self.spec)) > _MAX_INLINE_SPEC_LENGTH

    @property
    def spec_json(self) -> str:
        """The policy's complete definition `spec`, as indented JSON."""
        return _format_indented_json(self.spec)


def build_timeline(connection: Connection, study: VersionName) -> list[TimelineEntry]:
    """Return the registrations, freezes and openings of the version `study` and of all earlier versions.

    Earlier versions are included because their openings affect the standing of this version's results.
    """
    names = [name for name in list_version_names(connection) if name.plain == study.plain][: study.version]
    rows = {row.version: row for row in list_study_rows(connection, study.plain)}
    openings = list_study_openings(connection, study.plain)
    recovered_entries = list(_iter_recovered_timeline_entries(connection, names))
    entries: list[TimelineEntry] = []
    previous: Version | None = None
    previous_policies: list[PolicyRow] | None = None
    for name in names:
        row, version = rows[name.version], versions.load_version(connection, name.version_id)
        label = f" v{name.version}" if study.version > 1 else ""
        changed = _describe_changes(connection, previous, version) if previous else []
        registered = TimelineEntry(
            f"Registered{label}", row.registered_at, _describe_registration(row), name, changed
        )
        version_entries = [replace(registered, amendment=row.amendment)]
        if row.freeze_sha256:
            policies = list_frozen_policies(connection, name.version_id) if names[1:] else []
            changed = (
                [] if previous_policies is None else _describe_policy_changes(previous_policies, policies)
            )
            manifest = f"manifest {row.freeze_sha256[:12]}"
            version_entries.append(TimelineEntry(f"Frozen{label}", row.frozen_at, manifest, name, changed))
            previous_policies = policies
        if row.opened_at:
            splits = ", ".join(opening.split for opening in openings if opening.version == name.version)
            version_entries.append(TimelineEntry(f"Opened{label}", row.opened_at, splits, name))
        if any(opening.version <= name.version for opening in openings):
            version_entries[-1] = replace(
                version_entries[-1], findings=list(_list_claims_and_primary_results(connection, name))
            )
        for entry in (entry for entry in recovered_entries if entry.study == name):
            version_entries.insert(
                sum(str(other.timestamp) <= str(entry.timestamp) for other in version_entries), entry
            )
        if name.study == name.plain:  # only the current version can still be frozen or opened
            pending_steps = {
                "Frozen": not row.frozen_at and any(split.held_out for split in version.splits.values()),
                "Opened": bool(get_unauthorized_job_keys(connection, name.version_id)),
            }
            version_entries += [
                TimelineEntry(f"{step}{label}", None, "", name)
                for step, is_pending in pending_steps.items()
                if is_pending
            ]
        entries += version_entries
        previous = version
    return entries


def list_split_states(connection: Connection, study: VersionName) -> list[SplitState]:
    """Return the size and state of each data split of the study version `study`, development splits first.

    A split is identified by the hash of its data, so an opened split still counts as opened after it is
    renamed.
    """
    names = {name.version_id: name for name in list_version_names(connection)}
    opened, developed = list_opened_splits(connection), list_development_splits(connection)
    splits = sorted(
        get_version_splits(connection, study.version_id).values(), key=lambda s: (s.held_out, -s.n, s.name)
    )

    def list_versions_using_split(split: SplitRow, uses: Sequence[SplitRow]) -> list[VersionName]:
        ids = {use.version_id for use in uses if use.sha256 == split.sha256}
        return [names[version_id] for version_id in sorted(ids)]

    def select_study_versions(candidates: Sequence[VersionName]) -> list[int]:
        return [name.version for name in candidates if name.plain == study.plain]

    recovered = list_recovered_splits(connection)
    states = []
    for split in splits:
        opening_versions = list_versions_using_split(split, opened)
        development_versions = select_study_versions(list_versions_using_split(split, developed))
        rolled_back_studies = {row.study for row in recovered if row.sha256 == split.sha256}
        sealed = split.held_out and not (
            select_study_versions(opening_versions)
            or development_versions
            or study.plain in rolled_back_studies
        )
        phrases = ["held out" if split.held_out else "development"]
        if numbers := select_study_versions(opening_versions):
            phrases.append(
                "opened" if numbers == [study.version] else f"opened by {_format_version_numbers(numbers)}"
            )
        if study.plain in rolled_back_studies:
            phrases.append("opened before a rollback of the database")
        if split.held_out and development_versions:
            phrases.append(f"used for development by {_format_version_numbers(development_versions)}")
        if sealed:
            same_name_versions = select_study_versions(
                [names[use.version_id] for use in opened if use.name == split.name]
            )
            phrases.append("sealed")
            if same_name_versions:
                phrases.append(
                    f"but {_format_version_numbers(same_name_versions)} opened other data under this name"
                )
            elif opening_versions or rolled_back_studies:
                phrases.append("but another study has opened the same data")
        states.append(SplitState(split.name, split.n, split.held_out, sealed, ", ".join(phrases)))
    return states


def list_labelled_frozen_policies(connection: Connection, study: VersionName) -> list[FrozenChoice]:
    """Return the policies (decision rules recorded by jobs) fixed by the freeze of the version `study`.

    Policies with the same name are adjacent in the list.
    """
    by_name = defaultdict(list)
    for row in list_frozen_policies(connection, study.version_id):
        by_name[row.name].append(row)
    return [
        FrozenChoice(row.name, row.stage, row.job_id, label, json.loads(row.spec))
        for rows in by_name.values()
        for row, label in zip(rows, _build_policy_labels(rows), strict=True)
    ]


def _iter_recovered_timeline_entries(
    connection: Connection, names: Sequence[VersionName]
) -> Iterator[TimelineEntry]:
    """Yield a timeline entry for each opening or look that was recovered after a database rollback.

    Args:
        names: The study's versions, oldest first. An entry is assigned to the version that made the opening
            or look, or to the last of `names` if that version is not among them.
    """
    for rows in group_by_event(
        list_recovered_records_for_versions(connection, [name.version_id for name in names])
    ):
        first, splits = rows[0], ", ".join(row.split for row in rows)
        is_same_study = first.study == names[0].plain
        name = names[min(first.number, len(names)) - 1] if is_same_study else names[-1]
        detail = f"{splits}, by {first.study} v{first.number}; put back on record after a rollback"
        action = "Looked at" if first.look else "Opened"
        yield TimelineEntry(f"{action}, then forgotten", first.opened_at, detail, name)


def _describe_registration(row: StudyRow) -> str:
    details = [f"protocol {row.protocol_sha256[:12]}"]
    if row.git_commit:
        details.append(f"git {row.git_commit[:12]}{' with changes' if row.git_dirty else ''}")
    if row.amendment:
        details.append(f"amended: {row.amendment}")
    return ", ".join(details)


def _describe_changes(connection: Connection, old: Version, new: Version) -> list[str]:
    """Return one line for each difference between the study versions `old` and `new`.

    Changed free text, such as the research question, is quoted in full, since truncation could hide an edit.
    """
    before, after = _get_free_text_fields(old.protocol), _get_free_text_fields(new.protocol)
    text_changes = [
        f"{key}: {_to_json(before[key])} -> {_to_json(text)}"
        for key, text in after.items()
        if before.get(key, text) != text
    ]
    text_prefixes = tuple(f"{key}: " for key in after)
    other_changes = [
        line
        for line in changes.describe_version_changes(connection, old, new)
        if not line.startswith(text_prefixes)
    ]
    return text_changes + other_changes or ["the stages or claims are listed in another order"]


def _get_free_text_fields(protocol: Protocol) -> dict[str, Any]:
    says = {f'claim "{claim.name}" says': claim.says for claim in protocol.claim}
    return {"question": protocol.question, "primary": list(protocol.primary), **says}


def _describe_policy_changes(old: Sequence[PolicyRow], new: Sequence[PolicyRow]) -> list[str]:
    def group_specs(rows: Sequence[PolicyRow]) -> dict[str, list[Any]]:
        specs_by_name = defaultdict(list)
        for row in rows:
            specs_by_name[row.name].append((row.arm, row.seed, row.endpoint, row.spec))
        return specs_by_name

    before, after = group_specs(old), group_specs(new)
    return [
        f'policy "{name}" {"added" if name not in before else "changed" if name in after else "removed"}'
        for name in after | before
        if before.get(name) != after.get(name)
    ]


def _list_claims_and_primary_results(connection: Connection, study: VersionName) -> Iterator[TimelineFinding]:
    claims = list_claim_views(connection, study)
    rows = list_study_results(connection, study.study, primary_only=True)
    names = [claim.heading for claim in claims]
    names += [
        " ".join([row.name, *labels]) for row, labels in zip(rows, build_distinct_labels(rows), strict=True)
    ]
    all_rows: list[ClaimRow | ResultRow] = [*(claim.row for claim in claims), *rows]
    for name, row in zip(names, all_rows, strict=True):
        interval = format_interval(row.low, row.high, row.estimate, _DIGITS)
        value = f"{format_estimate(row.estimate, row.low, row.high, _DIGITS)} {interval or ''}".strip()
        yield TimelineFinding(
            name, value if row.result_id else "not computed", row.verdict, row.standing, row.result_id
        )
    yield from (
        TimelineFinding(name, "never reported") for name in list_missing_primary_results(connection, study)
    )


def _format_version_numbers(numbers: Sequence[int]) -> str:
    *first, last = numbers
    return f"versions {', '.join(map(str, first))} and {last}" if first else f"version {last}"


def _build_policy_labels(rows: Sequence[PolicyRow]) -> list[str]:
    """Return a label of `key=value` pairs for each of `rows`, to tell apart decision rules with one name.

    A label gives the experimental condition (`arm`), the `seed` and the checkpoint name (`endpoint`) of the
    model that the rule is for. If two labels would be equal, each label also gets its job's stage name and
    parameters, except those that all of `rows` share.
    """
    states = [
        tuple(
            f"{key}={value}"
            for key in ("arm", "seed", "endpoint")
            if (value := getattr(row, key)) is not None
        )
        for row in rows
    ]
    if len(set(states)) == len(states):
        return [" ".join(state) for state in states]
    job_labels = [[f"stage={row.stage}", *format_labels(row.params)] for row in rows]
    common = set(job_labels[0]).intersection(*job_labels)
    return [
        " ".join(dict.fromkeys([*state, *(label for label in labels if label not in common)]))
        for state, labels in zip(states, job_labels, strict=True)
    ]


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _abbreviate_value(value: Any) -> str:
    if len(text := _to_json(value)) <= _LINE_WIDTH // 2:
        return text
    if isinstance(value, list | dict):
        return f"{len(value):,} {'item' if isinstance(value, list) else 'field'}{'s' * (len(value) != 1)}"
    return f"{text[: _LINE_WIDTH // 2]}…"


def _format_indented_json(value: Any, indent: str = "") -> str:
    """Format `value` as indented JSON, keeping short values and flat lists on one line."""
    is_nested = isinstance(value, dict) or (
        isinstance(value, list) and any(isinstance(item, list | dict) for item in value)
    )
    if len(text := _to_json(value)) <= _LINE_WIDTH or not is_nested:
        return text
    inner_indent = indent + "  "
    if isinstance(value, dict):
        lines = [
            f"{inner_indent}{_to_json(key)}: {_format_indented_json(item, inner_indent)}"
            for key, item in value.items()
        ]
    else:
        lines = [inner_indent + _format_indented_json(item, inner_indent) for item in value]
    return text[0] + "\n" + ",\n".join(lines) + f"\n{indent}{text[-1]}"
