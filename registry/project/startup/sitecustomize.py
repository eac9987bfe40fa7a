"""Runs at the start of each Python subprocess of a job, to record its file accesses and redirect its imports.

The subprocess may be any Python version, and may not have Sealbook installed.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _install_hooks() -> None:
    startup_directory = os.path.dirname(os.path.abspath(__file__))
    shadowed_spec = PathFinder.find_spec(
        "sitecustomize", [entry for entry in sys.path if os.path.abspath(entry) != startup_directory]
    )
    try:
        if shadowed_spec and shadowed_spec.loader:
            shadowed_spec.loader.exec_module(module_from_spec(shadowed_spec))
    finally:
        if hasattr(sys, "addaudithook"):
            __import__("sealbook_journal").join_parent_journal()
            __import__("sealbook_source").install_worker_hooks()


_install_hooks()
