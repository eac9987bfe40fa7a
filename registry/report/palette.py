"""The colours, markers and dashes of figures, which match theme.css and chart.js.

Markers and dashes keep series distinguishable without colour.
"""

COLOURS = ("#1f6fb2", "#d55e00", "#00896b", "#b5489a", "#b98900", "#5a49b8", "#2aa5cf", "#333333", "#8c5a3c")
FAINT_COLOUR = "#9aa3ad"
MARKERS = ("o", "s", "^", "D", "v")
DASHES = ((), (5, 3), (1, 2), (7, 2, 1, 2), (11, 3))
