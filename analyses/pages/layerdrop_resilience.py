"""Build the report widget that shows which images each checkpoint still gets right with branches deleted."""

import json
from dataclasses import replace
from importlib.resources import files
from typing import Any

from analyses.layerdrop.masks import PANEL
from analyses.pages.explorers import build_explorer, encode_image_url
from analyses.pages.study import Row, StudyReader, group_rows
from sealbook import Explorer

type State = tuple[str, str, int]

_STATE = ("arm", "endpoint", "seed")


def build_resilience_explorer(study: StudyReader) -> list[Explorer]:
    """Return a report widget that shows which images stay correctly classified when branches are deleted.

    The widget is returned in a one-item list, which is empty if the study has no data for it. Before the
    opening, it shows only the bins of logit margin (true-class logit minus largest other logit) in which
    digit classes will be compared.
    """
    frozen = study.query_rows("policies", stage="strata", name="strata")
    strata = {(row["arm"], row["endpoint"], row["seed"]): json.loads(row["spec"]) for row in frozen}
    illustration_rows = _read_resilience_examples(study)
    galleries = group_rows(illustration_rows, *_STATE)
    if not (states := sorted({*strata, *galleries})):
        return []
    kinds = _read_values_by_state(study, "images_by_resilience", "kind")
    cells = _read_values_by_state(study, "resilience_by_bin", "bin", "digit", "quantity")
    coverage = _read_values_by_state(study, "resilience_coverage")
    swept = study.query_rows("mask_outcomes", "split", stage="test_sweep", mask=0)
    split = swept[0]["split"] if swept else None  # in a rehearsal, this is the stand-in split
    data = {
        "split": split,
        "panel": len(PANEL),
        "images": _encode_images(study, split, {row["index"] for row in illustration_rows}) if split else {},
        "states": [
            dict(zip(_STATE, state, strict=True))
            | {
                "strata": strata.get(state),
                "cells": cells.get(state),
                "coverage": coverage.get(state, {}).get(""),
                "kinds": kinds.get(state),
                "gallery": [
                    {column: row[column] for column in ("digit", "kind", "index", "resilience")}
                    for row in galleries.get(state, ())
                ],
            }
            for state in states
        ],
    }
    base_explorer = build_explorer("layerdrop_resilience", "Which images survive deletion", data, ())
    extra_style = files("analyses.pages.assets").joinpath("layerdrop_resilience.css").read_text("utf-8")
    return [replace(base_explorer, style=base_explorer.style + extra_style)]


def _read_resilience_examples(study: StudyReader) -> list[Row]:
    stored = study.load_artifact("damage", "illustrations") or {}
    columns = [column.tolist() for column in stored.values()]
    return [dict(zip(stored, row, strict=True)) for row in zip(*columns, strict=True)]


def _encode_images(study: StudyReader, split: str, indices: set[int]) -> dict[int, str]:
    if (data := study.load_split(split)) is None:
        return {}
    return {index: encode_image_url(data["image"][index], data["white"][index]) for index in sorted(indices)}


def _read_values_by_state(study: StudyReader, name: str, *labels: str) -> dict[State, dict[str, Any]]:
    """Return the values of the result `name`, keyed by checkpoint and then by the values of its `labels`.

    The outer key is (arm, endpoint, seed). The inner key is the label values joined by spaces.
    """
    values: dict[State, dict[str, Any]] = {}
    for row in study.query_results(name):
        key = " ".join(str(row[label]) for label in labels)
        for seed, value in json.loads(row["by_seed"]).items():
            values.setdefault((row["arm"], row["endpoint"], int(seed)), {})[key] = value
    return values
