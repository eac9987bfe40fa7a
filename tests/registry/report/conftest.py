import pytest

from registry import Section
from registry.audit.audit import AuditReport
from registry.model.version import VersionName
from registry.report.page import render_report_page
from registry.report.report import Report
from tests.registry import toy


@pytest.fixture
def toy_lab(lab, inline_jobs):
    return toy.write_study(lab)


def write_report_page(lab, *arguments):
    lab.ok("report", *arguments, "-o", "page.html")
    return lab.directory / "page.html"


def write_section_page(directory, *parts):
    """Write a page that contains only `parts`, without a registry, and return its path."""
    report = Report(VersionName("one", "one", 1, 1), AuditReport([]), sections=[Section("Mine", parts)])
    (directory / "page.html").write_text(render_report_page(report), encoding="utf-8")
    return directory / "page.html"
