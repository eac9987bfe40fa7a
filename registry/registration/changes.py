"""Describes how a registered study version differs from the study's current files or a later version."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sqlalchemy import Connection

from registry.db.studies.sources import get_source_file_hashes
from registry.formats.hashing import to_canonical_json
from registry.model.version import Version
from registry.registration.draft import Draft

_NAMED_SECTIONS = ("stage", "claim")


def describe_draft_changes(connection: Connection, draft: Draft) -> list[str]:
    """Return one line for each difference between `draft` and its study's current version, if it has one."""
    if draft.previous is None or not draft.is_new:
        return []
    return describe_version_changes(connection, draft.previous, draft) or [
        "the stages or claims are listed in another order"
    ]


def describe_version_changes(connection: Connection, old: Version, new: Draft | Version) -> list[str]:
    """Return lines that describe how a study differs between the version `old` and `new`.

    The lines cover the protocol's settings, the data splits, the source files and other project files.
    """
    setting_changes = list(
        _describe_setting_changes(
            _flatten_protocol(old.protocol.to_canonical_dict()),
            _flatten_protocol(new.protocol.to_canonical_dict()),
        )
    )
    return [
        *setting_changes,
        *_describe_split_changes(old, new),
        *_describe_source_changes(connection, old, new),
        *_describe_project_file_changes(old, new),
    ]


def describe_changed_files(changes: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return a line such as "file config.yaml changed" for each path that is listed in `changes`.

    Args:
        changes: Summaries of the project files that changed after jobs read them. Each holds the number of
            files ("n") and only the first few paths ("paths"). If paths are left out, a final line gives a
            lower bound on their number.
    """
    by_hash = {change["sha256"]: change for change in changes}.values()
    lines = sorted({f"file {path} changed" for change in by_hash for path in change["paths"]})
    unnamed_count = max((change["n"] - len(change["paths"]) for change in by_hash), default=0)
    return lines + [f"at least {unnamed_count:,} more files changed"] * bool(unnamed_count)


def _describe_split_changes(old: Version, new: Draft | Version) -> Iterator[str]:
    same_loader = (old.loader_sha256, old.protocol.to_canonical_dict().get("data")) == (
        new.loader_sha256,
        new.protocol.to_canonical_dict().get("data"),
    )
    differing = []
    for name in sorted(old.splits.keys() | new.splits.keys()):
        before, after = old.splits.get(name), new.splits.get(name)
        if not (before and after and before.sha256 == after.sha256):
            differing.append(f'split "{name}" {_classify_change(before, after)}')
    yield from differing
    if differing and same_loader:
        yield "the loader is as it was, so what it reads has changed, or it lacks a seed"


def _describe_source_changes(connection: Connection, old: Version, new: Draft | Version) -> list[str]:
    captured = {source.sha256: source.hashes for source in new.sources} if isinstance(new, Draft) else {}
    pairs = [(c.source_sha256, new.code[s].source_sha256) for s, c in old.code.items() if s in new.code]
    lines = set()
    for old_hash, new_hash in {*pairs, (old.loader_sha256, new.loader_sha256)}:
        if old_hash != new_hash:
            old_files = get_source_file_hashes(connection, old_hash)
            new_files = captured.get(new_hash) or get_source_file_hashes(connection, new_hash)
            differing = {path for path, _ in old_files.items() ^ new_files.items()}
            lines |= {
                f"source {path} {_classify_change(old_files.get(path), new_files.get(path))}"
                for path in differing
            }
    return sorted(lines)


def _describe_project_file_changes(old: Version, new: Draft | Version) -> list[str]:
    current_changes = {change["of"]: change for job in new.jobs for change in job.changes}
    new_changes = [change for key, change in current_changes.items() if change != old.changes.get(key)]
    reverted_changes = [old.changes[job.key] for job in new.jobs if job.key in old.changes]
    return describe_changed_files([*new_changes, *reverted_changes])


def _classify_change(before: object, after: object) -> str:
    return "added" if before is None else "removed" if after is None else "changed"


def _flatten_protocol(canonical_form: Mapping[str, Any]) -> dict[str, Any]:
    """Return the protocol dict `canonical_form` with each stage and claim under its own top-level key.

    Such a key has the form `stage "train"`.
    """
    named = {
        f'{key} "{entry["name"]}"': entry for key in _NAMED_SECTIONS for entry in canonical_form.get(key, ())
    }
    return {key: value for key, value in canonical_form.items() if key not in _NAMED_SECTIONS} | named


def _describe_setting_changes(
    old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = ""
) -> Iterator[str]:
    for key in dict.fromkeys([*new, *old]):
        before, after = old.get(key), new.get(key)
        if to_canonical_json(before) == to_canonical_json(after):
            continue
        if not prefix and key.startswith(_NAMED_SECTIONS) and None in (before, after):
            yield f"{key} {_classify_change(before, after)}"
        elif isinstance(before or {}, dict) and isinstance(after or {}, dict) and (before or after):
            yield from _describe_setting_changes(
                before or {}, after or {}, f"{prefix}{key}{' ' if ' ' in key else '.'}"
            )
        else:
            texts = [
                "unset" if value is None else f"{to_canonical_json(value):.60}" for value in (before, after)
            ]
            yield f"{prefix}{key}: {texts[0]} -> {texts[1]}"
