"""The output formats that `--format` selects."""

from enum import StrEnum


class OutputFormat(StrEnum):
    """The values of `--format` for commands that print rows."""

    table = "table"
    csv = "csv"
    json = "json"


class ResultsFormat(StrEnum):
    """The values of `--format` for `sealbook results`, which can also print Markdown and LaTeX."""

    table = "table"
    csv = "csv"
    json = "json"
    markdown = "markdown"
    latex = "latex"
