"""Side-by-side comparison of jobs, or of versions of studies."""

from registry.views.diff.comparison import TargetComparison, compare_targets
from registry.views.diff.patches import Patch
from registry.views.diff.rows import DiffRow, DiffSection
from registry.views.diff.sides import Side

__all__ = ["DiffRow", "DiffSection", "Patch", "Side", "TargetComparison", "compare_targets"]
