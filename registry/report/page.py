"""Rendering of a report as one HTML file."""

import base64
import hashlib
from importlib.resources import files

from registry.release import RELEASE
from registry.report.parts import Explorer
from registry.report.report import Report
from registry.report.templates import create_template_environment, escape_inline_code


def render_report_page(report: Report) -> str:
    """Return `report` as an HTML page that embeds its scripts and styles and makes no network request."""
    library = _concatenate_assets("page.js", "scales.js", "chart.js")
    explorers = [part for section in report.sections for part in section.parts if isinstance(part, Explorer)]
    styles = [
        _concatenate_assets("theme.css", "page.css", "frame.css"),
        *(explorer.style for explorer in explorers),
    ]
    # This content security policy makes the browser refuse every request, and every other script.
    hashes = " ".join(
        _compute_csp_hash(escape_inline_code(script))
        for script in (library, *(part.script for part in explorers))
    )
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src {hashes}"
    template = create_template_environment().get_template("page.html")
    return template.render(
        report=report, policy=policy, library=library, style="\n".join(styles), release=RELEASE
    )


def _concatenate_assets(*names: str) -> str:
    assets = files("registry.report.assets")
    return "\n".join(assets.joinpath(name).read_text("utf-8") for name in names)


def _compute_csp_hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
