"""Labels that distinguish results of the same name."""

from collections import defaultdict
from collections.abc import Sequence

from registry.db.outputs.results import ResultRow
from registry.display import format_labels


def build_distinct_labels(results: Sequence[ResultRow]) -> list[list[str]]:
    """Return a list of `key=value` strings for each of `results`, to tell apart results with the same name.

    Each list starts with the labels that the job attached to the result when reporting it. If several results
    have the same name and the same labels, their jobs' stage names and parameters are appended, except those
    that all these jobs share.
    """
    job_labels = [[f"stage={row.stage}", *format_labels(row.params)] for row in results]
    job_labels_by_key = defaultdict(list)
    for row, labels in zip(results, job_labels, strict=True):
        job_labels_by_key[row.name, row.labels].append(labels)
    common = {key: set(group[0]).intersection(*group) for key, group in job_labels_by_key.items()}
    return [
        format_labels(row.labels) + [label for label in labels if label not in common[row.name, row.labels]]
        for row, labels in zip(results, job_labels, strict=True)
    ]
