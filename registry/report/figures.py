"""Charts as SVG and PNG files, for papers."""

import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from registry.display import choose_decimal_precision, escape_control_characters
from registry.export.destination import write_output_file_atomically
from registry.report.palette import COLOURS, DASHES, FAINT_COLOUR, MARKERS
from registry.report.parts import Chart, Series

_MAX_MARKED_POINTS = 12  # a line of more points has no markers
_MAX_STEM_LENGTH = 60  # characters of a file's name
_LABEL_WIDTH = 48  # characters on a line of a label
_TITLE_WIDTH = 72
_MIN_FIGURE_WIDTH, _MIN_AXES_WIDTH = 6.4, 4.2  # in inches
_STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e9ed",
    "savefig.dpi": 200,
    "svg.fonttype": "none",  # text stays editable
    "svg.hashsalt": "sealbook",  # equal charts give equal files
}


def save_figures(charts: Iterable[Chart], directory: Path) -> list[str]:
    """Save each of `charts` in `directory` as an SVG and a PNG file, and return the files' stems."""
    names: list[str] = []
    stem_counts: Counter[str] = Counter()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the SVG keeps the character
        for chart in charts:
            stem = (
                "-".join(re.findall(r"\w+", f"{chart.title} {chart.view}".lower()))[:_MAX_STEM_LENGTH]
                or "figure"
            )
            stem_counts[stem] += 1
            names.append(stem if stem_counts[stem] == 1 else f"{stem}.{stem_counts[stem]}")
            figure = draw_figure(chart)
            for image_format, metadata in (("svg", {"Date": None}), ("png", {})):
                with write_output_file_atomically(directory / f"{names[-1]}.{image_format}") as partial_path:
                    figure.savefig(partial_path, format=image_format, metadata=metadata)
    return names


def draw_figure(chart: Chart) -> Figure:
    """Draw `chart` with matplotlib, and return the figure."""
    rows = chart.rows
    labels = list(dict.fromkeys(series.label for series in chart.series if not series.faint))
    # Where several series have points in one named row, each is drawn in its own lane of that row.
    marked_rows = [row for s in chart.series if not s.faint and s.style != "bars" for row in set(s.rows)]
    lane_count = len(labels) if len(set(marked_rows)) < len(marked_rows) else 1
    line_count = max((_wrap_label(row).count("\n") + 1 for row in rows), default=1)
    height = 0.7 + len(rows) * max(0.1 + 0.16 * line_count, 0.13 * lane_count) if rows else 3.4
    figure = Figure(figsize=(_MIN_FIGURE_WIDTH, height), layout="constrained")
    axes = figure.subplots()
    handles, stacked = {}, np.zeros(len(rows))
    for series in chart.series:
        index = None if series.faint else labels.index(series.label)
        if not rows:
            handle = _plot_series(axes, series, _to_float_array(series.y), index, horizontal=False)
        elif series.style == "bars":
            row_indices, widths = (
                [rows.index(row) for row in series.rows],
                np.nan_to_num(_to_float_array(series.x)),
            )
            handle = axes.barh(row_indices, widths, 0.7, stacked[row_indices], color=_get_colour(index))
            stacked[row_indices] += widths
        else:
            shift = 0.25 if index is None else 0.7 * ((index % lane_count + 0.5) / lane_count - 0.5)
            positions = np.array([rows.index(row) + shift for row in series.rows])
            handle = _plot_series(axes, series, positions, index, horizontal=True)
        if series.label:
            handles[series.label] = handle
    _configure_axes(axes, chart)
    _add_title_and_legend(figure, axes, chart, handles)
    return figure


def _add_title_and_legend(figure: Figure, axes: Axes, chart: Chart, handles: dict[str, Any]) -> None:
    """Add the title of `chart` above `axes` and a legend below them, and enlarge `figure` to fit both.

    Args:
        handles: The matplotlib artist for each legend entry, by label. If it is empty, no legend is added.
    """

    def measure_size_in_inches(*artists: Artist) -> tuple[float, float]:
        boxes = [artist.get_window_extent() for artist in artists]
        width, height = (max((box.size[i] for box in boxes), default=0) for i in (0, 1))
        return width / figure.dpi, height / figure.dpi

    def add_legend(column_count: int) -> Legend:
        labels = map(_wrap_label, handles)
        style = {"ncols": column_count, "frameon": False, "handlelength": 3, "columnspacing": 1.5}
        return figure.legend(handles.values(), labels, loc="outside lower center", **style)

    title = figure.suptitle(
        _wrap_label(chart.title, _TITLE_WIDTH), x=0.01, ha="left", fontsize=10, weight="bold"
    )
    view = axes.set_title(_wrap_label(chart.view, _TITLE_WIDTH), loc="left", fontsize=9)
    axes_width = measure_size_in_inches(*axes.get_yticklabels())[0] + max(
        _MIN_AXES_WIDTH, measure_size_in_inches(view, axes.xaxis.label)[0]
    )
    width = max(_MIN_FIGURE_WIDTH, measure_size_in_inches(title)[0] + 0.2, axes_width + 0.4)
    height = max(figure.get_figheight(), measure_size_in_inches(axes.yaxis.label)[1] + 0.7)
    height += measure_size_in_inches(title)[1] + measure_size_in_inches(view)[1] + 0.1
    if handles:
        column_width = measure_size_in_inches(test_legend := add_legend(1))[0] + 0.1
        test_legend.remove()
        width = max(width, column_width + 0.1)
        height += measure_size_in_inches(add_legend(min(len(handles), int(width / column_width))))[1] + 0.1
    figure.set_size_inches(width, height)


def _plot_series(axes: Axes, series: Series, y: NDArray[Any], index: int | None, *, horizontal: bool) -> Any:
    x, colour, is_line = _to_float_array(series.x), _get_colour(index), series.style == "line"
    marker = "" if is_line and len(x) > _MAX_MARKED_POINTS else MARKERS[(index or 0) % len(MARKERS)]
    if len(series.low):
        bounds = _to_float_array(series.low), _to_float_array(series.high)
        if horizontal:
            axes.hlines(y, *bounds, color=colour, linewidth=1.4)
        else:
            axes.vlines(x, *bounds, color=colour, linewidth=1.4)
    (handle,) = axes.plot(
        x,
        y,
        color=colour,
        linestyle=(0, DASHES[(index or 0) // len(COLOURS) % len(DASHES)]) if is_line else "",
        linewidth=1.2,
        marker=marker,
        fillstyle="none" if marker == "s" else "full",
        markersize=3.5 if series.faint else 5.5,
        zorder=2 if series.faint else 3,
    )
    return handle


def _configure_axes(axes: Axes, chart: Chart) -> None:
    rows = chart.rows
    axes.set(xlabel=_wrap_label(chart.x_label, _TITLE_WIDTH), ylabel=_wrap_label(chart.y_label))
    axes.grid(axis="x" if rows else "y")
    if chart.zero:
        (axes.axvline if rows else axes.axhline)(0, color="#59636e", linewidth=0.8)
    if rows:
        axes.set_yticks(range(len(rows)), map(_wrap_label, rows))
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.tick_params(axis="y", length=0)
    elif chart.log:
        axes.set_yscale("log")
    if all(x is None or float(x).is_integer() for series in chart.series for x in series.x):
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    elif choose_decimal_precision(None, *axes.get_xlim(), 4) is not None:
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))  # the labels are long


def _get_colour(index: int | None) -> str:
    return FAINT_COLOUR if index is None else COLOURS[index % len(COLOURS)]


def _to_float_array(values: Sequence[Any]) -> NDArray[np.float64]:
    return np.array(values, dtype=np.float64)


def _wrap_label(label: str, width: int = _LABEL_WIDTH) -> str:
    """Wrap `label` at `width` characters, and escape the dollar signs that matplotlib would parse as math."""
    return textwrap.fill(escape_control_characters(label), width).replace("$", r"\$")
