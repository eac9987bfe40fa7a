"""Regenerate the images in the docs. From the repository's root: python -m docs.images.regenerate"""

import io
import re
import tempfile
from pathlib import Path

from rich.console import Console

from registry.audit.audit import run_audit
from registry.db.engine.location import resolve_database_location
from registry.handle import Registry
from registry.report.page import render_report_page
from registry.report.report import build_report
from registry.studies import lookup
from registry.terminal.audit_summary import render_audit_summary

STUDY_NAME = "layerdrop-digits"
IMAGE_DIRECTORY = Path(__file__).parent


def write_audit_image(registry: Registry) -> None:
    """Write audit.svg, the terminal summary of the audit of `STUDY_NAME`."""
    console = Console(record=True, width=80, file=io.StringIO(), markup=False, highlight=False)
    console.print(render_audit_summary(registry, run_audit(registry, STUDY_NAME), STUDY_NAME))
    svg = console.export_svg(title=f"sealbook audit {STUDY_NAME}", unique_id="audit")
    # rich would fetch its font from a CDN.
    svg = re.sub(r"@font-face \{.*?\}\s*", "", svg, flags=re.DOTALL)
    (IMAGE_DIRECTORY / "audit.svg").write_text(
        svg.replace("Fira Code", "Menlo, Consolas, DejaVu Sans Mono"), "utf-8"
    )


def write_explorer_image(registry: Registry) -> None:
    """Write explorer.png, a screenshot of the layer explorer with two branches switched off."""
    from tests.browser import launch_or_skip, locate_card, visit_page

    with registry.db.read() as connection:
        study = lookup.resolve_version(connection, STUDY_NAME)
    with tempfile.TemporaryDirectory() as directory, launch_or_skip() as browser:
        (path := Path(directory, "page.html")).write_bytes(
            render_report_page(build_report(registry, study)).encode()
        )
        with visit_page(browser, path) as page:
            for layer in ("branch 1", "branch 3"):
                page.locator("#kept").get_by_label(layer).uncheck()
            explorer_card = locate_card(page, "Switch layers on and off")
            explorer_card.screenshot(
                path=IMAGE_DIRECTORY / "explorer.png", style="nav { visibility: hidden; }"
            )


def write_app_image() -> None:
    """Run sweep.py in a temporary registry and write app.png, a screenshot of its runs in the web app."""
    from tests.browser import launch_or_skip, visit_page, wait_until_idle
    from tests.lab import Lab
    from tests.registry.web.app_server import build_url, serve_app

    with tempfile.TemporaryDirectory() as directory, launch_or_skip() as browser:
        lab = Lab(directory)
        lab.ok("run", lab.write("sweep.py", (IMAGE_DIRECTORY / "sweep.py").read_text()))
        url_path = "/studies/digits/runs?colour=lr&log=val/loss&log=train/loss&log="
        with serve_app(lab) as client, visit_page(browser, build_url(client, url_path), 1500) as page:
            wait_until_idle(page)
            page.locator(".runs tbody tr").first.hover()
            page.screenshot(path=IMAGE_DIRECTORY / "app.png")


if __name__ == "__main__":
    registry_book = Registry.open(resolve_database_location(None))
    write_audit_image(registry_book)
    write_explorer_image(registry_book)
    write_app_image()
