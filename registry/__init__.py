"""Sealbook's registry. The names in `__all__` are the public API, which users import from `sealbook`.

The sub-packages are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from registry.errors import CheckError, InputError, RefusedError, SealbookError, SealedError

if TYPE_CHECKING:
    from registry.api.study import Run, Study, run
    from registry.formats.arrays import Arrays
    from registry.formats.tensors import as_tensors
    from registry.job.current import current_job
    from registry.job.inputs import Input, Point
    from registry.job.job import Job
    from registry.model.data import Data, Files
    from registry.report.parts import Chart, Explorer, Section, Series, Table
    from registry.stats.comparison import Comparison, compare
    from registry.stats.intervals import Interval, interval, paired
    from registry.stats.outcomes import Reference
    from registry.views.reader import Reader, connect

__all__ = [
    "Arrays",
    "Chart",
    "CheckError",
    "Comparison",
    "Data",
    "Explorer",
    "Files",
    "Input",
    "InputError",
    "Interval",
    "Job",
    "Point",
    "Reader",
    "Reference",
    "RefusedError",
    "Run",
    "SealbookError",
    "SealedError",
    "Section",
    "Series",
    "Study",
    "Table",
    "as_tensors",
    "compare",
    "connect",
    "current_job",
    "interval",
    "paired",
    "run",
]

# Imported on first use, so that `sealbook --help` loads neither NumPy nor SQLAlchemy.
_EXPORT_MODULES = {
    "Arrays": "formats.arrays",
    "Chart": "report.parts",
    "Comparison": "stats.comparison",
    "Data": "model.data",
    "Explorer": "report.parts",
    "Files": "model.data",
    "Input": "job.inputs",
    "Interval": "stats.intervals",
    "Job": "job.job",
    "Point": "job.inputs",
    "Reader": "views.reader",
    "Reference": "stats.outcomes",
    "Run": "api.study",
    "Section": "report.parts",
    "Series": "report.parts",
    "Study": "api.study",
    "Table": "report.parts",
    "as_tensors": "formats.tensors",
    "compare": "stats.comparison",
    "connect": "views.reader",
    "current_job": "job.current",
    "interval": "stats.intervals",
    "paired": "stats.intervals",
    "run": "api.study",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _EXPORT_MODULES:
            raise AttributeError(f"module 'registry' has no attribute {name!r}")
        return getattr(import_module(f"registry.{_EXPORT_MODULES[name]}"), name)
