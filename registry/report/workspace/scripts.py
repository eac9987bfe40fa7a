"""Listing and bundling of the JavaScript and CSS of the interactive table of runs and its charts."""

from importlib.metadata import distribution
from pathlib import Path

ASSET_DIRECTORY = Path(__file__).with_name("assets")
WORKSPACE_SCRIPTS = (
    "plot.js",
    "card.js",
    "curve-card.js",
    "scatter-card.js",
    "selection.js",
    "runs-table.js",
    "runs-charts.js",
    "workspace.js",
)
BOKEH_SCRIPTS = ("bokeh.min.js", "bokeh-api.min.js")


def locate_bokeh_file(name: str) -> Path:
    """Return the path of the BokehJS file `name`, without importing the `bokeh` package."""
    return Path(str(distribution("bokeh").locate_file(f"bokeh/server/static/js/{name}")))


def bundle_workspace_scripts() -> str:
    """Return BokehJS and the code of the interactive run table and charts as one script, for a report."""
    files = [
        *map(locate_bokeh_file, BOKEH_SCRIPTS),
        *(ASSET_DIRECTORY / name for name in (*WORKSPACE_SCRIPTS, "saved.js")),
    ]
    return ";\n".join(file.read_text("utf-8") for file in files)


def bundle_workspace_styles() -> str:
    """Return the CSS of the interactive run table and charts, to embed in a report.

    The shared rules are nested under `.workspace`, so that they cannot affect the HTML that users add to a
    report.
    """
    workspace_css, saved_page_css = (
        (ASSET_DIRECTORY / name).read_text("utf-8") for name in ("workspace.css", "saved.css")
    )
    return f".workspace {{\n{workspace_css}}}\n{saved_page_css}"
