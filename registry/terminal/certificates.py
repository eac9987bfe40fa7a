"""Terminal rendering of certified risks: statistical upper bounds on the error rates of decision policies."""

import json
from collections.abc import Iterator

from rich.console import RenderableType

from registry.db.outputs.certificates import RiskRow
from registry.model.risks import format_column_filter, format_exact_percent
from registry.terminal.output import build_table, render_text

DEFAULT_RISK_LIMIT = 20
_COLUMNS = ("policy", "risk", "among", "at most", "delta", "counted")
_FOOTNOTE = (
    "A policy's bounds all hold in the population, but for a chance of at most delta for each policy. "
    "A test set can still exceed them."
)


def render_certified_risks(risks: list[RiskRow], *, show_all: bool) -> Iterator[RenderableType]:
    """Yield a Rich table of `risks`, followed by its footnotes.

    Args:
        risks: Statistical upper bounds on the error rates of decision rules (policies) that jobs recorded.
        show_all: Whether to list every bound, and not only the first `DEFAULT_RISK_LIMIT`.
    """
    visible_risks = risks if show_all else risks[:DEFAULT_RISK_LIMIT]
    yield build_table(_COLUMNS, map(_format_risk_row, visible_risks), "Certified risks")
    yield render_text(_FOOTNOTE, "dim")
    if hidden_count := len(risks) - len(visible_risks):
        yield render_text(f"{hidden_count:,} more are in the view certified_risks, or under --all.", "dim")


def _format_risk_row(row: RiskRow) -> list[str]:
    policy = " ".join(str(part) for part in (row.name, row.arm, row.seed, row.endpoint) if part is not None)
    counts_by_loss = {
        "harm": f"{row.harmed} of {row.n}",
        "net": f"{row.harmed} - {row.repaired} of {row.n}",
        "error": f"{row.harmed} of {row.answered} answered",
    }
    risk = row.risk if row.loss == "harm" else f"{row.risk} ({row.loss})"
    among = format_column_filter(json.loads(row.among)) or "all"
    return [
        policy,
        risk,
        among,
        format_exact_percent(row.alpha),
        format_exact_percent(row.delta),
        counts_by_loss[row.loss],
    ]
