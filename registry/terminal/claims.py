"""Renders claims for the terminal: a sentence for each claim, and forest plots."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.measure import Measurement
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from registry.display import choose_decimal_precision, format_decimal
from registry.model.states import Standing
from registry.terminal.output import STYLES_BY_VALUE, render_text
from registry.views.claims import ClaimView, group_claims_by_axis

_MIN_PLOT_WIDTH, _MAX_PLOT_WIDTH = 20, 40


def render_claims(claims: Sequence[ClaimView], title: str = "Claims") -> RenderableType:
    """Return a Rich renderable that describes each of `claims` in full, under the heading `title`.

    Each claim has its name, a sentence with its estimate and evidence, and its verdict and standing. Forest
    plots of the estimates follow.
    """
    parts: list[RenderableType] = [render_text(_format_title(claims, title), "bold")]
    for claim in claims:
        row = claim.row
        parts.append(render_text(f"#{row.result_id} " * bool(row.result_id) + claim.heading, "bold"))
        outcome = Text(", ").join(render_text(word) for word in (row.verdict, row.standing) if word)
        sentence = render_text(claim.sentence, "none")
        parts.append(
            _indent_line(Text.assemble(sentence, " Verdict: ", outcome, ".") if outcome else sentence)
        )
        if claim.power_forecast:
            parts.append(_indent_line(render_text(claim.power_forecast, "cyan")))
    plots = _build_forest_plots(claims)
    return Group(*parts, "", plots) if plots.rows else Group(*parts)


def render_claims_summary(claims: Sequence[ClaimView], title: str) -> RenderableType:
    """Return a renderable with one line for each of `claims`: its name, verdict and standing."""
    grid = Table.grid(padding=(0, 2))
    for row in (claim.row for claim in claims):
        grid.add_row(
            _format_claim_name(row.result_id, row.name),
            render_text(row.verdict or "awaits the opening"),
            render_text(row.standing),
        )
    return Group(render_text(_format_title(claims, title), "bold"), grid)


def _format_title(claims: Sequence[ClaimView], title: str) -> str:
    is_rehearsal = any(claim.row.standing is Standing.DEVELOPMENT for claim in claims)
    return f"{title}, rehearsed on a stand-in split" if is_rehearsal else title


def _indent_line(line: Text) -> RenderableType:
    return Padding(line, (0, 0, 0, 2), expand=False)


def _format_claim_name(result_id: int | None, name: str) -> Text:
    return render_text(f"#{result_id} {name}" if result_id else name, "none")


def _build_forest_plots(claims: Sequence[ClaimView]) -> Table:
    """Return a forest plot for each quantity that `claims` measure, in one table so that they align."""
    grid = Table.grid(Column(overflow="fold"), Column(), Column(no_wrap=True), padding=(0, 2))
    for measure, group in group_claims_by_axis(claims).items():
        bounds = [
            bound or 0.0 for claim in group for bound in (claim.row.low, claim.row.high, *claim.margins)
        ]
        axis = _Axis(min(bounds), max(bounds))
        for claim in group:
            grid.add_row(
                _format_claim_name(claim.row.result_id, claim.row.name),
                _PlotLine(axis, claim),
                render_text(claim.row.verdict),
            )
        grid.add_row(_indent_line(render_text(measure, "dim")), _PlotLine(axis, None), "")
    return grid


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float

    def get_cell_index(self, value: float | None, width: int) -> int:
        span = self.high - self.low
        return round(((value or 0.0) - self.low) / span * (width - 1)) if span else width // 2


@dataclass(frozen=True)
class _PlotLine:
    """One row of a text forest plot, scaled to the available width.

    It draws the estimate and confidence interval of `claim`, and the thresholds that the claim is tested
    against. If `claim` is None, it prints the limits of `axis`.
    """

    axis: _Axis
    claim: ClaimView | None

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(_MIN_PLOT_WIDTH, _MAX_PLOT_WIDTH)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width, axis = options.max_width, self.axis
        if self.claim is None:
            decimals = choose_decimal_precision(None, axis.low, axis.high, 3)
            low, high = format_decimal(axis.low, decimals, 3), format_decimal(axis.high, decimals, 3)
            yield Text(f"{low} {high.rjust(width - len(low) - 1)}", "dim")
            return
        bar, dot, margin = "-o|" if options.ascii_only else "─●│"
        row, cells = self.claim.row, [" "] * width
        for index in range(axis.get_cell_index(row.low, width), axis.get_cell_index(row.high, width) + 1):
            cells[index] = bar
        for value in self.claim.margins:
            cells[axis.get_cell_index(value, width)] = margin
        cells[axis.get_cell_index(row.estimate, width)] = dot
        yield Text("".join(cells), STYLES_BY_VALUE.get(str(row.verdict), ""), no_wrap=True)
