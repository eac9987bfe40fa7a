"""The tables, charts and interactive elements from which a study's own code can build a report section."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from registry.errors import InputError, suggest_name

type Number = float | None
_STYLES = ("points", "line", "bars")


@dataclass(frozen=True)
class Series:
    """One set of points, one line or one set of bars in a `Chart`.

    If `y` holds strings, the chart is horizontal: each string names a category, which is drawn as one row.

    Args:
        label: The legend entry. Series with the same label share a colour and an entry.
        x: The x coordinates. In a horizontal chart, these are the plotted values. None leaves a gap.
        y: The y coordinates, or the row names of a horizontal chart. None leaves a gap.
        style: "points", "line" or "bars". Bars require row names in `y`, and are stacked.
        low: The lower end of each value's error bar. Empty for no error bars.
        high: The upper end of each value's error bar. Empty for no error bars.
        tips: Tooltips: one for each point, or one for a whole line.
        faint: Whether to draw the series small and grey, for example to show individual values beside their
            mean.

    Raises:
        InputError: `style` is unknown, `y`, `low` or `high` does not match the length of `x`, `x` contains a
            string, or bars have no row names.
    """

    label: str
    x: Sequence[Number]
    y: Sequence[Number] | Sequence[str]
    style: Literal["points", "line", "bars"] = "points"
    low: Sequence[Number] = ()
    high: Sequence[Number] = ()
    tips: Sequence[str] = ()
    faint: bool = False

    def __post_init__(self) -> None:
        if self.style not in _STYLES:
            raise InputError(
                f'Series "{self.label}" has no style "{self.style}". {suggest_name(self.style, _STYLES)}'
            )
        if len(self.y) != len(self.x) or (len(self.low), len(self.high)) not in ((0, 0), (len(self.x),) * 2):
            raise InputError(f'Series "{self.label}" needs a y, and any low and high, for each x.')
        if any(isinstance(x, str) for x in self.x) or (
            self.style == "bars" and len(self.y) and not self.rows
        ):
            raise InputError(f'Series "{self.label}" takes numbers in x. Names, which bars need, go in y.')

    @property
    def rows(self) -> list[str]:
        """The category names in `y`, which label a horizontal chart's rows. Empty if `y` holds numbers."""
        return [y for y in self.y if isinstance(y, str)]


@dataclass(frozen=True)
class Chart:
    """A chart of one or more `Series` in a report.

    Args:
        title: The heading. Consecutive charts with the same title share one figure, which has a menu for
            choosing the chart to display.
        x_label: The label of the x axis.
        y_label: The label of the y axis.
        series: The series to draw.
        view: This chart's name in that menu.
        note: Text to show with the chart.
        log: Whether the y axis is logarithmic.
        zero: Whether the axis of the plotted values includes zero.

    Raises:
        InputError: The series mix category names (strings) and numbers in `y`.
    """

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    view: str = ""
    note: str = ""
    log: bool = False
    zero: bool = False

    def __post_init__(self) -> None:
        if self.rows and any(len(series.rows) < len(series.y) for series in self.series):
            raise InputError(f'Chart "{self.title}" mixes names and numbers in y. Use one or the other.')

    @property
    def rows(self) -> list[str]:
        """The distinct category names (strings in `y`) of all series, in order of first appearance."""
        return list(dict.fromkeys(row for series in self.series for row in series.rows))


@dataclass(frozen=True)
class Table:
    """A table in a report.

    Args:
        title: The heading.
        rows: One mapping from column name to value for each row, as `Reader.sql` returns. None is displayed
            as "undefined". The first 1,000 rows are shown.
        note: Text below the table.
    """

    title: str
    rows: Sequence[Mapping[str, Any]]
    note: str = ""


@dataclass(frozen=True)
class Explorer:
    """An interactive part of a report, with its own HTML, JavaScript and CSS.

    `html`, `script` and `style` are not escaped, so pass any untrusted text in `data`.

    Args:
        title: The heading, which may be empty.
        html: The markup inside the explorer's root element.
        script: JavaScript that calls `sealbook.explorer((root, data, charts) => ...)`.
        data: The value that the script receives as JSON. It may contain NumPy arrays.
        style: CSS to add to the page.
        charts: Charts for the script to draw. They are also saved with the report's other figures.
    """

    title: str
    html: str
    script: str
    data: Any = None
    style: str = ""
    charts: Sequence[Chart] = ()


Part = str | Table | Chart | Explorer


@dataclass(frozen=True)
class Section:
    """A titled section of a report, which a protocol's `report` function returns.

    Args:
        title: The heading.
        parts: Strings, each of which is a paragraph, and `Table`, `Chart` and `Explorer` objects. Empty
            strings, tables without rows and charts without points are omitted.

    Raises:
        InputError: A part has another type.
    """

    title: str
    parts: Sequence[Part]

    def __post_init__(self) -> None:
        parts = [self.parts] if isinstance(self.parts, Part) else list(self.parts)
        for part in parts:
            if not isinstance(part, Part):
                raise InputError(
                    f'Section "{self.title}" holds a {type(part).__name__}. '
                    "Its parts are text, and Sealbook's Table, Chart and Explorer."
                )
        object.__setattr__(self, "parts", [part for part in parts if not _is_part_empty(part)])

    @property
    def charts(self) -> list[Chart]:
        """The charts in this section, including those inside its `Explorer` parts."""
        nested = (part.charts if isinstance(part, Explorer) else [part] for part in self.parts)
        return [part for parts in nested for part in parts if isinstance(part, Chart)]


def _is_part_empty(part: Part) -> bool:
    if isinstance(part, Chart):
        return not any(len(series.x) for series in part.series)
    return not part.rows if isinstance(part, Table) else not part
