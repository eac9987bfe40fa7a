"""SQL conditions that select study versions by the `study` column of a view.

That column has a plain name such as "wine" for a study's current version, and "wine@1" for an earlier one.
"""

from sqlalchemy import ColumnElement, FromClause, Text, cast, literal, or_, true


def build_version_filter(view: FromClause, study: str | None) -> ColumnElement[bool]:
    """Build a SQL condition that selects the rows of `view` that belong to one study version.

    Args:
        study: The version's name, such as "wine" or "wine@1". None selects the current version of every
            study.
    """
    return view.c.study == study if study else ~view.c.study.contains("@")


def build_all_versions_filter(view: FromClause, study: str | None) -> ColumnElement[bool]:
    """Build a SQL condition that selects the rows of `view` that belong to any version of `study`.

    If `study` is None, the condition selects all rows.
    """
    if study is None:
        return true()
    return or_(view.c.study == study, view.c.study == literal(f"{study}@") + cast(view.c.version, Text))
