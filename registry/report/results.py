"""The results in a report: plots of the primary results, the protocol's SQL tables, and a searchable list."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files

from sqlalchemy import Connection

from registry.db.outputs.results import ResultRow, count_results, list_study_results
from registry.db.seal.caveats import get_study_caveats
from registry.display import format_estimate, format_interval
from registry.handle import Registry
from registry.model.version import VersionName
from registry.report.parts import Chart, Explorer, Part, Series, Table
from registry.views.claims import ClaimView
from registry.views.labels import build_distinct_labels
from registry.views.notices import Footnotes, Notice, build_footnotes, build_job_only_notices, build_notices
from registry.views.results import query_protocol_tables

MAX_PLOTTED_RESULTS = 40
MAX_LISTED_RESULTS = 15_000


@dataclass(frozen=True)
class PrimaryResult:
    """The results that share one name, and a chart of them, for a study's report.

    The name is one that the study's protocol lists as primary, meaning a main outcome of the study.

    Attributes:
        rows: The results to display. It is empty until the stage that reports them has run.
        omitted_count: The number of results with this name that are left out of `rows`, which holds at most
            `MAX_PLOTTED_RESULTS`.
    """

    name: str
    rows: Sequence[ResultRow]
    omitted_count: int
    chart: Chart | None


def load_footnotes(
    connection: Connection, study: str, rows: Iterable[ResultRow], claims: Iterable[ClaimView] = ()
) -> Footnotes:
    """Return numbered footnotes that warn about how results of the study version `study` were obtained.

    Args:
        rows: The results that the footnotes cover.
        claims: The claims that the footnotes cover.
    """
    return build_footnotes(build_notices(rows, get_study_caveats(connection, study), study, claims))


def load_job_only_notices(connection: Connection, study: str, claims: Iterable[ClaimView]) -> list[Notice]:
    """Return the warnings about held-out jobs that no result or claim of the study version `study` shows.

    A report needs these warnings because its SQL tables may still display those jobs' outputs.

    Args:
        claims: The version's claims. A kind of warning that one of them already has is not returned.
    """
    if not any((caveats_by_job := get_study_caveats(connection, study)).values()):
        return []
    return build_job_only_notices(list_study_results(connection, study), caveats_by_job, study, claims)


def load_primary_results(
    connection: Connection, study: str, names: Sequence[str], claims: Iterable[ClaimView]
) -> list[PrimaryResult]:
    """Return the results of the study version `study` for each name in `names`, with a chart of them.

    Args:
        names: The result names that the study's protocol lists as primary, meaning its main outcomes.
        claims: The version's claims. If a name has no result and is also the name of a claim, it is omitted.
    """
    claim_names = {claim.declaration.name for claim in claims}
    rows_by_name: dict[str, list[ResultRow]] = {name: [] for name in names}
    for row in _format_row_labels(list_study_results(connection, study, primary_only=True)):
        rows_by_name[row.name].append(row)
    return [
        PrimaryResult(
            name,
            rows[:MAX_PLOTTED_RESULTS],
            len(rows[MAX_PLOTTED_RESULTS:]),
            _build_interval_chart(name, rows[:MAX_PLOTTED_RESULTS]),
        )
        for name, rows in rows_by_name.items()
        if rows or name not in claim_names
    ]


def _format_row_labels(rows: list[ResultRow]) -> list[ResultRow]:
    return [
        replace(row, labels=" ".join(labels))
        for row, labels in zip(rows, build_distinct_labels(rows), strict=True)
    ]


def _build_interval_chart(name: str, rows: Sequence[ResultRow]) -> Chart | None:
    if all(row.estimate is None for row in rows):
        return None
    row_names = [row.labels for row in rows] if rows[1:] else [""]
    seeds = [
        (value, row_name, f"seed {seed}")
        for row, row_name in zip(rows, row_names, strict=True)
        for seed, value in json.loads(row.by_seed).items()
    ]
    estimate, low, high = zip(*((row.estimate, row.low, row.high) for row in rows), strict=True)
    values, seed_row_names, tips = zip(*seeds, strict=True)
    series = [
        Series("", estimate, row_names, low=low, high=high),
        Series("", values, seed_row_names, tips=tips, faint=True),
    ]
    zero = any(row.predicted or (row.low or 0) < 0 < (row.high or 0) for row in rows)
    return Chart(name, name, "", series, zero=zero)


def build_protocol_tables(registry: Registry, study: VersionName) -> Iterator[Part]:
    """Run the SQL queries in the protocol of `study`, and yield a `Table` or an error message for each."""
    for table in query_protocol_tables(registry, study):
        yield (
            f"{table.title}: {table.error}"
            if table.error
            else Table(table.title, list(table.row_set.to_dicts()))
        )


def build_searchable_result_list(
    connection: Connection, study: str, claims: Iterable[ClaimView]
) -> Iterator[Part]:
    """Yield an interactive, searchable list of the results of the study version `study`, for its report.

    If the list is truncated to `MAX_LISTED_RESULTS`, a paragraph that says so follows. To keep the page
    small, each distinct string is stored once and the rows refer to it by index.
    """
    if not (results := list_study_results(connection, study, limit=MAX_LISTED_RESULTS)):
        return
    notes = load_footnotes(connection, study, results)
    string_indices: dict[str, int] = {}
    rows = []
    for row in _format_row_labels(results):
        strings = (row.name, row.labels, row.verdict, row.standing, notes.marks.get(row.result_id))
        # Format in Python, because floats in the page's JSON have too few digits for a narrow interval.
        estimate = format_estimate(row.estimate, row.low, row.high, 4)
        interval = format_interval(row.low, row.high, row.estimate, 4) or ""
        numbers = [row.result_id, estimate, interval, row.n, row.missing]
        rows.append(
            numbers + [string_indices.setdefault(string or "", len(string_indices)) for string in strings]
        )
    assets = files("registry.report.assets")
    html, script, style = (assets.joinpath(f"search.{k}").read_text("utf-8") for k in ("html", "js", "css"))
    notices = [(notice.is_reason, notice.line, notice.advice) for notice in notes.notices]
    claim_names = [(claim.row.result_id, claim.declaration.name) for claim in claims if claim.row.result_id]
    data = {"texts": list(string_indices), "rows": rows, "notices": notices, "claims": claim_names}
    yield Explorer("", html, script, data, style)
    if (total := count_results(connection, study)) > MAX_LISTED_RESULTS:
        yield f"The first {MAX_LISTED_RESULTS:,} of {total:,}. For the rest: `sealbook results {study} --all`"
