"""Comparison of two or more jobs or study versions: tables of their values, and diffs of their files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from registry.handle import Registry
from registry.model.row_set import RowSet
from registry.model.version import VersionName
from registry.views.diff.job_facts import collect_job_diff_values
from registry.views.diff.patches import Patch, build_patch
from registry.views.diff.result_facts import add_suffixes_to_duplicate_names
from registry.views.diff.rows import DiffSection, build_diff_section
from registry.views.diff.sides import Side, SideFacts, Topic, resolve_diff_targets
from registry.views.diff.version_facts import collect_diff_values_per_version

MAX_SECTION_ROWS = 200
MAX_PATCHES = 30


@dataclass(frozen=True)
class TargetComparison:
    """The result of comparing several jobs or study versions.

    Attributes:
        sides: The jobs or versions that were compared.
        sections: The compared values, grouped by topic, such as parameters or packages. Topics without values
            are omitted.
        patches: Unified diffs from the files of `sides[0]` to the files of each other job or version.
        notes: Sentences that say what could not be compared.
    """

    sides: list[Side]
    sections: list[DiffSection]
    patches: list[Patch]
    notes: list[str]

    @property
    def differs(self) -> bool:
        """Whether any compared value differs between the compared jobs or versions."""
        return any(section.differing_count for section in self.sections)

    def to_row_set(self, *, include_equal: bool) -> RowSet:
        """Return the comparison as a table, with one column for each compared job or study version.

        There is one row for each compared property, such as a parameter. There is also one row for each
        unified diff of a file, with the diff's text in the column of the job or version that has the changed
        file.

        Args:
            include_equal: Whether to include the properties that have the same value in every job or version.
        """
        labels = [side.label for side in self.sides]
        rows = [
            (section.title, row.name, *row.values, row.differs)
            for section in self.sections
            for row in section.rows
            if row.differs or include_equal
        ]
        for patch in self.patches:
            text = patch.note or "\n".join(patch.lines)
            rows.append(
                (
                    "Patches",
                    patch.path,
                    *(text if label == patch.after else None for label in labels),
                    True,
                )
            )
        return RowSet(["section", "name", *add_suffixes_to_duplicate_names(labels), "differs"], rows)


@dataclass(frozen=True)
class _FileChange:
    path: str
    labels: tuple[str, str]
    hashes: tuple[str, str]
    is_readable: bool


def compare_targets(
    registry: Registry, targets: Sequence[str], study: VersionName | None = None, *, unlimited: bool = False
) -> TargetComparison:
    """Compare several jobs or several study versions, and return their values and the diffs of their files.

    Args:
        targets: Either job IDs, such as "12" or "#12", or study version names, such as "wine" or "wine@1".
        study: The study version whose openings decide whether a held-out job's outputs are visible. If it is
            None, a version that includes the job is chosen, preferably one in which the outputs are visible.
        unlimited: Whether to return all rows and diffs. Otherwise, there are at most `MAX_SECTION_ROWS` rows
            in each section of the comparison, and at most `MAX_PATCHES` diffs.
    """
    with registry.db.read() as connection:
        sides = resolve_diff_targets(connection, targets, study)
        jobs = [
            collect_job_diff_values(connection, side.study, side.job_id)
            for side in sides
            if side.job_id is not None
        ]
        facts = jobs or collect_diff_values_per_version(connection, sides)
    limit = None if unlimited else MAX_SECTION_ROWS
    sections = [
        build_diff_section(topic.value, [side_facts.topics.get(topic) for side_facts in facts], limit)
        for topic in Topic
    ]
    changes = list(_find_changed_files(sides, facts))
    readable = [change for change in changes if change.is_readable]
    patches = [
        build_patch(registry, change.path, change.labels, change.hashes)
        for change in readable[: None if unlimited else MAX_PATCHES]
    ]
    notes = list(dict.fromkeys(note for side_facts in facts for note in side_facts.notes))
    if omitted_count := len(readable) - len(patches):
        notes.append(f"Patches are left out for {omitted_count:,} more of the files that differ.")
    if unreadable_paths := list(dict.fromkeys(change.path for change in changes if not change.is_readable)):
        others = f" and {len(unreadable_paths) - 1:,} more" * (len(unreadable_paths) > 1)
        notes.append(
            f"Only the hash is on record of {unreadable_paths[0]}{others}. The bytes of a small text file "
            "are kept if git tracks it, or the stage's `files` names it."
        )
    return TargetComparison(
        sides, [diff_section for diff_section in sections if diff_section.total_count], patches, notes
    )


def _find_changed_files(sides: Sequence[Side], facts: Sequence[SideFacts]) -> Iterator[_FileChange]:
    """Yield each file that exists in both `sides[0]` and another of `sides`, but with different content.

    Args:
        sides: The compared jobs or study versions.
        facts: The values of each of `sides`, which include its files' hashes.
    """
    first, seen = facts[0], set()
    # A version's stored files have one hash for each directory, so only jobs get patches of stored files.
    topics = [Topic.SOURCE, Topic.PROJECT_FILES, *[Topic.STORED_FILES] * (sides[0].job_id is not None)]
    for topic, (side, other) in product(topics, zip(sides[1:], facts[1:], strict=True)):
        old, new = first.topics.get(topic, {}), other.topics.get(topic, {})
        renamed = _match_stage_source_files(first, other) if topic is Topic.SOURCE else {}
        for path, before in old.items():
            new_path = path if path in new else renamed.get(str(path), path)
            after = new.get(new_path)
            is_changed = isinstance(before, str) and isinstance(after, str) and before != after
            if is_changed and (change := (side.label, before, str(after))) not in seen:
                seen.add(change)
                name = str(path) if new_path == path else f"{path} => {new_path}"
                is_readable = before in first.readable_digests and after in other.readable_digests
                yield _FileChange(name, (sides[0].label, side.label), change[1:], is_readable)


def _match_stage_source_files(first: SideFacts, other: SideFacts) -> dict[str, str]:
    """Match the source files that define the same stage's function in two compared jobs or study versions.

    Return a dict from each such file's path in `first` to its path in `other`. The two paths may differ, for
    example when one study is a renamed copy of the other.
    """
    return {
        path: other.entry_files[stage]
        for stage, path in first.entry_files.items()
        if stage in other.entry_files
    }
