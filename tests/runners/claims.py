"""Checks on the claims of a finished built-in study."""

import json

import pytest


def read_claims(lab):
    return {row["name"]: row for row in lab.sql("SELECT * FROM claims ORDER BY position")}


def parse_seed_values(row):
    values = json.loads(row["by_seed"]) if isinstance(row["by_seed"], str) else row["by_seed"]
    return {int(seed): value for seed, value in values.items() if value is not None}


def assert_claim_covers_result(claim, result, factor=1):
    """Assert that `factor` times `claim` has the values of `result`, and an interval at least as wide."""
    assert claim["interval_over"] == "seeds and examples"
    assert {seed: factor * value for seed, value in parse_seed_values(claim).items()} == pytest.approx(
        parse_seed_values(result)
    )
    assert factor * claim["estimate"] == pytest.approx(result["estimate"])
    assert factor * claim["low"] <= result["low"] + 1e-9
    assert factor * claim["high"] >= result["high"] - 1e-9
