"""The Jinja environment and filters that the HTML report and the web app share."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import groupby
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from registry.display import escape_control_characters, format_count, format_estimate, format_interval
from registry.errors import InputError
from registry.report import table_layout
from registry.report.parts import Chart, Explorer, Part, Series, Table

_DIGITS = 7
_INTERVAL_DIGITS = 15  # seven could round a narrow interval to a point
_INHERITED_THEME_PATTERN = re.compile(r"color-scheme\s*:\s*inherit", re.IGNORECASE)


@dataclass(frozen=True)
class PartGroup:
    """Consecutive report elements of one type, such as tables or charts, which are laid out side by side."""

    kind: str
    parts: list[Any]


def create_template_environment(*loaders: jinja2.BaseLoader) -> jinja2.Environment:
    """Return a Jinja environment with HTML autoescaping and the filters that report templates use.

    A template is looked up in `loaders` first, and then in the directory registry/report/assets.
    """
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([*loaders, jinja2.PackageLoader("registry.report", "assets")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "group_parts": _group_report_parts_by_type,
        "json_value": to_json_value,
        "inline_code": escape_inline_code,
        "prose": _render_paragraph_html,
        "table_layout": table_layout.lay_out_table,
        "cell": table_layout.format_cell,
        "estimate": lambda row: format_estimate(row.estimate, row.low, row.high, 4),
        "interval": lambda row: format_interval(row.low, row.high, row.estimate, 4),
        "format_count": format_count,
        "follows_theme": lambda explorer: bool(_INHERITED_THEME_PATTERN.search(explorer.style)),
    }
    return environment


def to_json_value(value: Any, digits: int = _DIGITS) -> Any:
    """Convert `value` recursively to types that JSON can represent.

    Floats are rounded to `digits` significant digits, non-finite floats become None, and control characters
    in strings are escaped.

    Raises:
        InputError: `value` contains an unsupported type.
    """
    if isinstance(value, np.ndarray | np.generic):
        return to_json_value(value.tolist(), digits)
    if isinstance(value, float):
        if not math.isfinite(value):
            return None
        return int(value) if value.is_integer() and abs(value) < 2**53 else float(f"{value:.{digits}g}")
    if isinstance(value, str):
        return escape_control_characters(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, Chart) and any(len(series.low) for series in value.series):
        digits = _INTERVAL_DIGITS
    if isinstance(value, Chart | Series):
        return {field.name: to_json_value(getattr(value, field.name), digits) for field in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item, digits) for key, item in value.items()}
    if isinstance(value, Iterable):
        return [to_json_value(item, digits) for item in value]
    raise InputError(f"A page cannot hold a {type(value).__name__}. Use numbers, text, lists and dicts.")


def _group_report_parts_by_type(parts: Iterable[Part]) -> Iterator[PartGroup]:
    for kind, group in groupby(parts, _get_part_type_name):
        members: list[Any] = list(group)
        if kind == "Chart":
            members = [list(views) for _, views in groupby(members, lambda chart: chart.title)]
        yield PartGroup(kind, members)


def _get_part_type_name(part: Part) -> str:
    return next(
        part_type.__name__ for part_type in (str, Table, Chart, Explorer) if isinstance(part, part_type)
    )


def _render_paragraph_html(paragraph: str) -> Markup:
    """Escape `paragraph` as HTML, and wrap each span between backticks in a `<code>` element."""
    pieces = re.split(r"`([^`]+)`", escape_control_characters(paragraph))
    return Markup().join(Markup("<code>{}</code>").format(p) if i % 2 else p for i, p in enumerate(pieces))


def escape_inline_code(source: str) -> Markup:
    """Return the script or CSS `source` in a form that can be inlined in HTML.

    Line endings become LF, and `</script` and `</style` are escaped.
    """
    return Markup(re.sub(r"</(?=script|style)", r"<\\/", re.sub(r"\r\n?", "\n", source), flags=re.IGNORECASE))
