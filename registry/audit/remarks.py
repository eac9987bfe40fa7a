"""Builds the informational messages that the audit prints when it has found no problem."""

import json
import platform
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from importlib import metadata

from sqlalchemy import Connection

from registry.db.outputs.results import list_study_results
from registry.db.reporting.activity import count_jobs_by_stage
from registry.db.reporting.lineage import list_used_packages
from registry.db.seal.claims import list_claim_rows
from registry.db.seal.openings import get_opening_event_id, list_frozen_held_out_splits
from registry.db.studies.versions import list_primary_result_names, list_version_names
from registry.errors import SealbookError
from registry.log import get_logger
from registry.model.version import VersionName
from registry.release import RELEASE
from registry.splits.overlap.comparison import create_split_comparer
from registry.store.store import Store
from registry.studies import versions

_DISTRIBUTIONS = {"sklearn": "scikit-learn", "PIL": "pillow", "yaml": "pyyaml"}

logger = get_logger(__name__)


def list_missing_primary_results(connection: Connection, study: VersionName) -> list[str]:
    """Return the names of results that `study` declared as primary, but that match no result or claim.

    The list is empty while any stage has neither run nor been rehearsed, because that stage may still record
    the missing results.
    """
    if not (names := list_primary_result_names(connection, study.version_id)):
        return []
    reported = {row.name for row in list_study_results(connection, study.study, primary_only=True)}
    reported |= {row.name for row in list_claim_rows(connection, study.study)}
    missing = [name for name in names if name not in reported]
    return missing if missing and _has_every_stage_run(connection, study.study) else []


def _has_every_stage_run(connection: Connection, study: str) -> bool:
    """Return whether all jobs of `study` have finished.

    A job on held-out data counts as finished if a rehearsal of it has finished.
    """
    unfinished_counts: Counter[str] = Counter()
    for counts in count_jobs_by_stage(connection, study):
        finished = counts.done + counts.diverged
        unfinished_counts[counts.stage] += (
            -finished if counts.rehearsal else counts.pending + counts.running + counts.failed
        )
    return all(count <= 0 for count in unfinished_counts.values())


def describe_missing_primary_results(connection: Connection, version_ids: Collection[int]) -> Iterator[str]:
    """Yield a message for each result that a study version declared as primary but never recorded.

    Among `version_ids`, each study's current version is checked, and so is every earlier version that had an
    opening. An amendment therefore cannot hide a missing result by removing its declaration.
    """
    for study in list_version_names(connection):
        if study.version_id in version_ids and (
            study.study == study.plain or get_opening_event_id(connection, study.version_id)
        ):
            for name in list_missing_primary_results(connection, study):
                yield f'The primary result "{name}" of {study.study} was never reported.'


def describe_shared_splits(
    connection: Connection, store: Store, version_ids: Collection[int]
) -> Iterator[str]:
    """Yield a message for each held-out split whose examples are used by more than one frozen study version.

    Each further study version that is tested on the same examples raises the chance of a false positive.

    Args:
        version_ids: The study versions whose held-out splits are checked. Each split is compared with the
            held-out splits of all frozen versions in the registry.
    """
    frozen, comparer = list_frozen_held_out_splits(connection), create_split_comparer(store)
    for split in {(row.study, row.name): row for row in frozen if row.version_id in version_ids}.values():
        exact = versions.load_version(connection, split.version_id).protocol.exact
        try:
            matches = comparer.match_examples_in_splits(split, frozen, exact, opened=True)
        except SealbookError as error:  # the split's data was omitted from an archive
            logger.debug("Cannot compare split %s of %s: %s", split.name, split.study, type(error).__name__)
            continue
        sharing = {row.version_id: row for row in frozen if matches[row]}
        if len(sharing) > 1:
            studies = ", ".join(dict.fromkeys(row.study for row in sharing.values()))
            yield (
                f'{len(sharing)} freezes share examples of split "{split.name}" of {split.study}, '
                f"{sum(row.opened for row in sharing.values())} of them opened ({studies})."
            )


def describe_package_drift(connection: Connection, version_ids: Collection[int]) -> Iterator[str]:
    """Yield a message for each Python package whose version differs between jobs, or from the installed one.

    A local version suffix, such as "+cpu", is ignored in the comparison.

    Args:
        version_ids: The IDs of the study versions whose jobs are checked.
    """
    used = defaultdict(set)
    for packages in list_used_packages(connection, version_ids):
        for name, package_version in json.loads(packages).items():
            used[name].add(package_version)
    for name, package_versions in sorted(used.items()):
        installed = _get_installed_version(name)
        public_versions = {text.partition("+")[0] for text in (*package_versions, installed) if text}
        if len(public_versions) > 1:
            suffix = f"; this host has {installed}" if installed else ""
            yield f"Drift: jobs ran on {name} {' and '.join(sorted(package_versions))}{suffix}."


def _get_installed_version(module: str) -> str | None:
    if version := {"python": platform.python_version(), "sealbook": RELEASE}.get(module):
        return version
    try:
        return metadata.version(_DISTRIBUTIONS.get(module, module))
    except metadata.PackageNotFoundError:
        return None
