"""Classifies a source file as part of Sealbook, of a library, or of the user's project."""

import os
import sysconfig
from pathlib import Path

from registry.model.source import BUILT_IN_PACKAGES

SEALBOOK_HOME = Path(__file__).parents[2]
SEALBOOK_DIRECTORIES = tuple(
    f"{SEALBOOK_HOME / package}{os.sep}"
    for package in ("registry", "sealbook", "migrations", *BUILT_IN_PACKAGES)
)
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}{os.sep}"
_SITE_DIRECTORY_NAMES = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


def is_sealbook_file(file: str) -> bool:
    """Return whether the path `file` is in one of Sealbook's packages, which include the built-in studies."""
    return file.startswith(SEALBOOK_DIRECTORIES)


def is_installed_library(file: str) -> bool:
    """Return whether the path `file` is under site-packages or dist-packages, and is not part of Sealbook."""
    return any(name in file for name in _SITE_DIRECTORY_NAMES) and not is_sealbook_file(file)


def is_project_file(file: str) -> bool:
    """Return whether the path `file` is the user's code, as opposed to Sealbook's or a library's.

    A relative path counts only if it is an existing `.py` file. This excludes names that occur in tracebacks
    but are not local files, such as "<frozen os>" or Cython's "pandas/x.pyx".
    """
    if is_sealbook_file(file) or is_installed_library(file) or file.startswith(_STANDARD_LIBRARY):
        return False
    return file.startswith(os.sep) or (file.endswith(".py") and Path(file).is_file())
