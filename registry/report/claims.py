"""Forest plots of the estimates and confidence intervals of a study's claims, for its HTML report."""

import json
from collections.abc import Sequence

from registry.report.parts import Chart, Series
from registry.views.claims import ClaimView, group_claims_by_axis


def build_forest_plots(claims: Sequence[ClaimView]) -> list[Chart]:
    """Return one forest plot for each group of `claims` that measure the same quantity."""
    return [_build_forest_plot(measure, group) for measure, group in group_claims_by_axis(claims).items()]


def _build_forest_plot(measure: str, claims: Sequence[ClaimView]) -> Chart:
    rows = [claim.row for claim in claims]
    estimate, names, low, high = zip(
        *((row.estimate, row.name, row.low, row.high) for row in rows), strict=True
    )
    series = [
        Series(f"estimate and {claims[0].confidence_level} interval", estimate, names, low=low, high=high)
    ]
    margins = [(margin, claim.row.name) for claim in claims for margin in claim.margins]
    if any(margin for margin, _ in margins):
        values, row_names = zip(*margins, strict=True)
        series.append(Series("margin", values, row_names))
    seeds = [
        (value, row.name, f"seed {seed}")
        for row in rows
        for seed, value in json.loads(row.by_seed or "{}").items()
    ]
    if seeds:
        values, row_names, tips = zip(*seeds, strict=True)
        series.append(Series("", values, row_names, tips=tips, faint=True))
    return Chart(f"Claims: {measure}", measure, "", series, zero=any(not margin for margin, _ in margins))
