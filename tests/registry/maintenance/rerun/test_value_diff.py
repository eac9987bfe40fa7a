import math

import ml_dtypes
import numpy as np
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from registry.maintenance.rerun import value_diff

POINTS = st.dictionaries(st.tuples(st.sampled_from("ab"), st.integers(0, 5)), st.integers(-3, 3).map(float))


@given(POINTS, POINTS, st.randoms())
def test_points_are_paired_by_name_and_step_in_any_order(recorded, now, random):
    streams = [[(*key, value, "finite") for key, value in points.items()] for points in (recorded, now)]
    random.shuffle(streams[1])
    differences = value_diff.diff_metric_points(*streams)
    assert set(differences) == {name for name, _ in recorded | now}
    for name, gap in differences.items():
        keys = [key for key in recorded | now if key[0] == name]
        distances = [abs(recorded[key] - now[key]) for key in keys if key in recorded and key in now]
        unmatched = len(keys) - len(distances)
        assert (gap.value_count, gap.unmatched_count) == (len(keys), unmatched)
        assert gap.differing_count == unmatched + sum(map(bool, distances))
        assert gap.max_difference == (max(distances, default=0) or None)


def test_non_numeric_values_are_distinguished():
    recorded = [("m", step, None, kind) for step, kind in enumerate(["nan", "inf", "undefined", "nan"])]
    now = [("m", step, None, kind) for step, kind in enumerate(["nan", "-inf", "undefined", "undefined"])]
    gap = value_diff.diff_metric_points(recorded, now)["m"]
    assert (gap.differing_count, gap.max_difference) == (2, None)


def test_arrays_are_compared_block_by_block(tmp_path, monkeypatch):
    monkeypatch.setattr(value_diff, "_BLOCK_SIZE", 2)
    half = ml_dtypes.bfloat16
    recorded = {"w": np.array([1, 2, math.nan, 4, 5], half), "shape": np.zeros(2), "gone": np.zeros(1)}
    now = {"w": np.array([1.5, 2, math.nan, math.inf, 3], half), "shape": np.zeros(3)}
    recorded["text:t"], now["text:t"] = (np.frombuffer(t, "uint8") for t in (b'["a", "b"]', b'["a", "cd"]'))
    for name, arrays in {"recorded": recorded, "now": now}.items():
        safetensors.numpy.save_file(arrays, tmp_path / name)
    value_diff.diff_array_files(tmp_path / "recorded", tmp_path / "now", differences := {})
    assert differences == {
        "w": value_diff.ValueDiff(5, 3, 0, 2.0, 5.0, 3.0),
        "shape": value_diff.ValueDiff(1, 1, 0, None, "F64 [2]", "F64 [3]"),
        "gone": value_diff.ValueDiff(1, 1, 1, None, "F64 [1]", None),
        "t": value_diff.ValueDiff(2, 1, 0, None, "b", "cd"),
    }
