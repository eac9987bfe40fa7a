"""Writes the page of an opened, sealed or imported study, and inspects its tables and images."""

import base64
import io
import shutil

import numpy as np
from PIL import Image

from tests.lab import Lab
from tests.registry.inline import run_jobs_inline


def write_study_page(lab, study, directory, *options):
    lab.ok("report", study, "-o", directory / "page.html", *options)
    return directory / "page.html"


def write_sealed_page(lab, study, directory):
    """Write the page of a sealed twin of `study`, in a copy of a registry with all its held-out outputs."""
    shutil.copytree(lab.directory / ".sealbook", directory / ".sealbook")
    copy = Lab(directory)
    with run_jobs_inline():
        copy.ok("run", study, "--as", "twin")
    return write_study_page(copy, "twin", directory)


def write_imported_page(lab, study, directory):
    """Write the page of `study` from an imported archive, which contains no splits."""
    lab.ok("export", "-o", directory / "a.zip", "--without-weights")
    imported = Lab(directory / "imported")
    imported.ok("import", directory / "a.zip")
    return write_study_page(imported, study, directory)


def list_overflowing_tables(page):
    """Return the IDs of the explorer's tables that are wider than their parent element."""
    tables = page.locator("#classes, #policies")
    return tables.evaluate_all(
        "all => all.filter(t => t.offsetWidth > t.parentNode.clientWidth).map(t => t.id)"
    )


def decode_digit_image(src):
    """Return the pixels of the data URL `src`, on the data set's scale of 0 to 16."""
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(src.partition(",")[2]))))
    return np.rint((255 - pixels) / 255 * 16)
