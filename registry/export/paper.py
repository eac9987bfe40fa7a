"""A study's claims and primary results as tables for a paper, with a paragraph of methods."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from registry.db.outputs.results import ResultRow
from registry.db.seal.claims import list_claim_rows
from registry.db.seal.openings import list_study_openings
from registry.db.studies.versions import StudyRow, list_study_rows
from registry.display import escape_control_characters, format_estimate, format_interval
from registry.handle import Registry
from registry.model.states import Standing
from registry.model.version import VersionName
from registry.release import RELEASE
from registry.views.claims import ClaimView, format_p_value
from registry.views.labels import build_distinct_labels
from registry.views.notices import build_footnotes, build_notices
from registry.views.results import StudyResults

_SHA256_PATTERN = re.compile(r"\b[0-9a-f]{64}\b")
_MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"[\\`*_\[\]<>|~$&#@]")
_LATEX_ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}  # after a row's end, these would be read as its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)


@dataclass(frozen=True)
class PaperTable:
    """A table of results for a research paper, as plain text that is later rendered as Markdown or LaTeX."""

    caption: str
    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Paper:
    """A study's result tables and paragraphs for a research paper.

    They are plain text, which is escaped when it is rendered as Markdown or LaTeX.
    """

    tables: list[PaperTable]
    paragraphs: list[str]


def build_paper(
    registry: Registry, study: VersionName, study_results: StudyResults, *, include_secondary: bool
) -> Paper:
    """Return the result tables, footnotes and methods paragraph for a paper about the study version `study`.

    They cover the claims in `study_results`, and the results that the protocol declares as primary. The other
    results are included if `include_secondary` is true, or if there is neither a claim nor a primary result.
    """
    primary = [row for row in study_results.results if row.primary_rank]
    results = (
        primary if (primary or study_results.claims) and not include_secondary else study_results.results
    )
    notes = build_footnotes(build_notices(results, study_results.caveats, study.study, study_results.claims))

    def format_standing(standing: Standing | None, result_id: int | None) -> str:
        marks = notes.marks.get(result_id or 0)
        return f"{standing or '-'} (note {marks})" if marks else standing or "-"

    tables = []
    if claims := study_results.claims:
        header = [
            "Claim",
            "Estimate",
            f"{claims[0].confidence_level} interval",
            "Adjusted p",
            "Seeds",
            "Examples",
        ]
        rows = [
            [*_format_claim_cells(claim), format_standing(claim.row.standing, claim.row.result_id)]
            for claim in claims
        ]
        tables.append(PaperTable(f"The claims of {study.plain}.", [*header, "Verdict", "Standing"], rows))
    if results or study_results.never_reported:
        rows = [
            [*_format_result_cells(row, labels), format_standing(row.standing, row.result_id)]
            for row, labels in zip(results, build_distinct_labels(results), strict=True)
        ]
        rows += [[name, "-", "-", "-", "never reported", "-"] for name in study_results.never_reported]
        header = ["Result", "Estimate", "95% interval", "Seeds", "Verdict", "Standing"]
        tables.append(PaperTable(f"Results of {study.plain}, with intervals over seeds only.", header, rows))
    return Paper(
        tables,
        [
            *(f"Note {n}. {notice.line}." for n, notice in enumerate(notes.notices, start=1)),
            *(f'On "{claim.declaration.name}": {claim.row.note}.' for claim in claims if claim.row.note),
            " ".join(
                [
                    *_describe_study_history(registry, study),
                    *_describe_statistical_methods(study_results, results),
                ]
            ),
        ],
    )


def render_markdown(document: Paper) -> str:
    """Return the tables and paragraphs of `document` as Markdown."""

    def format_row(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(_escape_markdown, cells))} |"

    blocks = []
    for table in document.tables:
        rows = [format_row(table.header), "|---" * len(table.header) + "|", *map(format_row, table.rows)]
        blocks += [_escape_markdown(table.caption), "\n".join(rows)]
    return "\n\n".join([*blocks, *map(_escape_markdown, document.paragraphs)])


def render_latex(document: Paper) -> str:
    """Return the tables and paragraphs of `document` as LaTeX, which requires the `booktabs` package."""
    tables = ("\n".join(_render_latex_table(table)) for table in document.tables)
    paragraphs = (
        _SHA256_PATTERN.sub(_insert_latex_breaks, _escape_latex(paragraph))
        for paragraph in document.paragraphs
    )
    return "\n\n".join([r"% Needs \usepackage{booktabs}", *tables, r"{\sloppy", *paragraphs, "}"])


def _render_latex_table(table: PaperTable) -> Iterator[str]:
    """Yield the lines of LaTeX source for `table`.

    The first cell of each row is typeset across the full width of the table, above the row's other cells.
    That cell can be a whole sentence, which would not fit in a column.
    """

    def format_row(cells: Sequence[str]) -> str:
        return " & ".join(map(_escape_latex, cells)) + r" \\"

    width = len(table.header) - 1
    yield from (r"\begin{table*}", rf"\caption{{{_escape_latex(table.caption)}}}")
    yield r"\smallskip\footnotesize\setlength{\tabcolsep}{3pt}"
    yield rf"\begin{{tabular*}}{{\linewidth}}{{@{{\extracolsep{{\fill}}}}{'r' * (width - 2)}ll@{{}}}}"
    yield from (r"\toprule", format_row(table.header[1:]))
    for name, *figures in table.rows:
        yield r"\midrule"
        yield rf"\multicolumn{{{width}}}{{@{{}}p{{\linewidth}}@{{}}}}{{{_escape_latex(name)}}} \\"
        yield format_row(figures)
    yield from (r"\bottomrule", r"\end{tabular*}", r"\end{table*}")


def _insert_latex_breaks(digest: re.Match[str]) -> str:
    return r"\allowbreak{}".join(textwrap.wrap(digest[0], 4))


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL_CHARACTERS.sub(r"\\\g<0>", _collapse_whitespace(text))


def _escape_latex(text: str) -> str:
    escaped = re.sub(r"(?<![\w.])-(?=\d)", "$-$", _collapse_whitespace(text).translate(_LATEX_ESCAPES))
    return re.sub(r'(?<![^\s(])"', "``", escaped).replace('"', "''")


def _collapse_whitespace(text: str) -> str:
    return escape_control_characters(" ".join(text.split()))


def _format_claim_cells(claim: ClaimView) -> list[str]:
    row, terms = claim.row, f"{claim.quantity} {claim.expectation}"
    figures = ["-"] * 5
    if row.estimate is not None and row.p_adjusted is not None:
        examples = f"{row.examples:,}" + (f" ({row.n_groups:,} groups)" if row.n_groups else "")
        interval = str(format_interval(row.low, row.high, row.estimate))
        estimate = format_estimate(row.estimate, row.low, row.high)
        figures = [estimate, interval, format_p_value(row.p_adjusted), f"{row.seeds:,}", examples]
    return [
        f"{(claim.declaration.says or claim.declaration.name).rstrip('.')}: {terms}",
        *figures,
        row.verdict or "not tested",
    ]


def _format_result_cells(row: ResultRow, labels: list[str]) -> list[str]:
    return [
        " ".join([row.name, *labels]),
        format_estimate(row.estimate, row.low, row.high),
        format_interval(row.low, row.high, row.estimate) or "-",
        f"{row.n} of {row.n + row.missing}" if row.missing else str(row.n),
        row.verdict or "-",
    ]


def _describe_study_history(registry: Registry, study: VersionName) -> Iterator[str]:
    with registry.db.read() as connection:
        opened = [opening.version for opening in list_study_openings(connection, study.plain)]
        earlier = {
            row.version: row
            for row in list_study_rows(connection, study.plain)
            if row.version <= study.version
        }
        first = earlier[min([*opened, study.version])]
        declared, current = (
            [claim.name for claim in list_claim_rows(connection, version_name)]
            for version_name in (first.study, study.study)
        )
    yield f"The study {study.plain} was recorded with Sealbook {RELEASE}."
    if not first.freeze_sha256:
        yield "It has not been frozen, and no figure here comes from held-out data."
        return
    freeze_date = _get_date_part(first.frozen_at)
    yield f"Its protocol, code and choices were frozen on {freeze_date} ({_describe_manifest(first)})."
    if not first.opened_at:
        state = "No held-out split has been opened" if first.has_held_out_data else "It has no held-out data"
        yield f"{state}, so every figure here comes from development data."
        return
    yield f"The held-out data were then opened, on {_get_date_part(first.opened_at)}."
    for later in (earlier[n] for n in sorted(earlier) if n > first.version):
        yield f"Version {later.version} amended it after the opening ({_describe_manifest(later)}):"
        yield f'"{later.amendment}".'
    if withdrawn := [name for name in declared if name not in current]:
        yield f"Claims that were declared before the opening, and withdrawn since: {', '.join(withdrawn)}."


def _describe_manifest(version: StudyRow) -> str:
    return f"manifest SHA-256 {version.freeze_sha256}" if version.freeze_sha256 else "not frozen"


def _get_date_part(timestamp: str | None) -> str:
    return str(timestamp).partition("T")[0]


def _describe_statistical_methods(study_results: StudyResults, results: Sequence[ResultRow]) -> Iterator[str]:
    if claims := study_results.claims:
        yield "A claim's interval covers the variation between seeds and between examples, by a crossed"
        yield "random-effects model, and is not adjusted for the number of claims."
        if any(claim.row.n_groups for claim in claims):
            yield "Examples of one group were kept together by the jackknife."
        if any(claim.declaration.statistic != "mean" for claim in claims):
            yield "Statistics other than a mean were jackknifed over blocks of examples."
        yield "With under 30 events, the interval of a rate is widened to include Wilson's, or"
        yield "Bonett and Price's for a difference. Verdicts follow from p-values adjusted by Holm's method"
        yield f"over all the declared claims, at a family-wise level of {claims[0].alpha:g}."
    if results:
        yield "The results' intervals are t intervals over seeds. They leave out the sampling of examples,"
        yield "and their verdicts are not corrected for their number."
