"""Rendering of the web app's Jinja templates, with their filters and globals."""

import json
from typing import Any
from urllib.parse import quote

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse

from registry.display import format_labels
from registry.model.money import format_dollars
from registry.model.version import VersionName
from registry.release import RELEASE
from registry.report.templates import create_template_environment
from registry.report.workspace import scripts
from registry.web import downloads

_SECONDS_PER_UNIT = (("h", 3600), ("min", 60))


def render_template(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    """Render the Jinja template `template` with the variables `values`, and return it as an HTML response.

    Args:
        template: The template's file name, without ".html".
        status: The HTTP status code.
    """
    shared = {"request": request, "registry": request.app.state.registry.db.location}
    return HTMLResponse(_TEMPLATES.get_template(f"{template}.html").render(shared | values), status)


def build_study_url(study: VersionName | str, *parts: object) -> str:
    """Return the URL path of `study`, followed by the path segments `parts`."""
    name = study if isinstance(study, str) else study.study
    return "/".join(["/studies", quote(name, safe="@"), *map(str, parts)])


def _format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, size = next((pair for pair in _SECONDS_PER_UNIT if seconds >= 2 * pair[1]), ("s", 1))
    return f"{seconds / size:,.1f} {unit}"


def _format_param_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


_TEMPLATES = create_template_environment(jinja2.PackageLoader("registry.web", "templates"))
_TEMPLATES.filters |= {
    "param_value": _format_param_value,
    "duration": _format_duration,
    "label_words": format_labels,
    "money": format_dollars,
    "timestamp": lambda time: time.replace("T", " ").replace("Z", " UTC"),
    "thousands": "{:,}".format,
}
_TEMPLATES.tests["image"] = downloads.is_image
_TEMPLATES.globals |= {
    "study_url": build_study_url,
    "static_url": downloads.build_static_url,
    "workspace_scripts": (*scripts.BOKEH_SCRIPTS, *scripts.WORKSPACE_SCRIPTS),
    "release": RELEASE,
}
