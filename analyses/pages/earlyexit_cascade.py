"""Build report tables for cascades: policies that apply an early-exit rule and then an abstention rule."""

import json
from collections import defaultdict
from collections.abc import Iterator

from analyses.pages.study import Row, StudyReader
from sealbook import Table

_COLUMNS = {
    "coverage": "coverage",
    "covered_accuracy": "covered accuracy",
    "missed_toxic": "missed toxic",
    "mean_depth": "mean depth",
}


def build_cascade_tables(study: StudyReader, split_label: str) -> Iterator[Table]:
    """Yield two tables of the policies that combine early exit with abstention: held-out, then calibration.

    A table has no rows until its results are recorded. `split_label` is the name to show for the held-out
    split.
    """
    specs = {
        (row["arm"], row["name"]): json.loads(row["spec"])
        for row in study.query_rows("policies", stage="cascade")
    }
    for stage, split, title_split in (
        ("report_cascade", "test", split_label),
        ("cascade", *["calibration"] * 2),
    ):
        measures_by_cascade: dict[tuple[str, str], Row] = defaultdict(dict)
        for measure, column in _COLUMNS.items():
            for row in study.query_results(f"cascade_{measure}", stage=stage):
                if row["split"] == split:
                    value = int(row["estimate"]) if measure == "missed_toxic" else row["estimate"]
                    measures_by_cascade[row["arm"], row["policy"]][column] = value
        rows = [
            {
                "head": head,
                "gate": name.removeprefix("cascade_"),
                **measures,
                "pair": _describe_cascade_parameters(specs[head, name]),
            }
            for (head, name), measures in measures_by_cascade.items()
        ]
        note = (
            "A message that reaches the last block is answered only if the head is confident, and otherwise "
            "goes to REVIEW. The pair is chosen on calibration under both rules' limits, with no guarantee."
        )
        yield Table(f"Cascades, {title_split}", rows, note)


def _describe_cascade_parameters(spec: Row) -> str:
    if spec["fallback"]:
        return "none met the limits, so it reviews every message"
    return " ".join(f"{name}={value}" for name, value in spec["parameters"].items())
