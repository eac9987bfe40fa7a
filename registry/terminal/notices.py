"""Terminal rendering of warnings about results. Only the warnings that lower a standing are coloured."""

from collections.abc import Iterable

from rich.console import Group, RenderableType
from rich.padding import Padding

from registry.model.states import Standing
from registry.terminal.output import STYLES_BY_VALUE, render_text
from registry.views.notices import Notice


def render_notices(notices: Iterable[tuple[str, Notice]], *, with_advice: bool = True) -> RenderableType:
    """Return a Rich renderable with one line for each warning in `notices`.

    Args:
        notices: Pairs of a prefix that says what the warning is about, such as "#1, #2", and the warning.
        with_advice: Whether to add each warning's advice below it. Identical advice is shown only once.
    """
    lines: list[RenderableType] = []
    printed_advice = set()
    for subject, notice in notices:
        style = STYLES_BY_VALUE[Standing.EXPLORATORY] if notice.is_reason else "none"
        lines.append(render_text(f"{subject}: {notice.line}" if subject else notice.line, style))
        if with_advice and notice.advice not in printed_advice:
            printed_advice.add(notice.advice)
            lines.append(Padding(render_text(notice.advice, "dim"), (0, 0, 0, 2), expand=False))
    return Group(*lines)
