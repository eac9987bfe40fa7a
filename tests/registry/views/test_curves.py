"""Long curves are thinned, and keep their extremes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.studies import lookup
from registry.views import curves
from registry.views.curves import Curve, downsample_curve, load_curves
from tests.registry import toy


@given(st.lists(st.floats(-1e6, 1e6) | st.just(np.nan), min_size=1, max_size=300), st.integers(2, 40))
def test_a_thinned_curve_has_only_real_points_with_both_ends_the_extremes_and_a_gap(values, point_count):
    raw_values = np.array(values)
    curve = downsample_curve(Curve(np.arange(len(raw_values), dtype=float), raw_values), point_count)
    indices = curve.steps.astype(int)
    np.testing.assert_array_equal(curve.values, raw_values[indices])
    assert (indices[0], indices[-1]) == (0, len(raw_values) - 1) and (np.diff(indices) > 0).all()
    assert len(indices) <= 1.5 * point_count + 2
    assert np.isnan(curve.values).any() == np.isnan(raw_values).any()
    if finite := [value for value in values if not np.isnan(value)]:
        assert (np.nanmin(curve.values), np.nanmax(curve.values)) == (min(finite), max(finite))


def test_means_cover_each_bucket_so_that_spikes_do_not_bias_smoothing():
    values = np.tile([0.0] * 9 + [10.0], 100)[:-5]
    assert list(downsample_curve(Curve(np.arange(995.0), values), 200).means[[0, -3, -1]]) == [1, 1, 0]


@pytest.fixture
def curve_reader(any_lab, inline_jobs):
    body = """
        for step in reversed(range(5000)):
            job.log({"loss": 99.0 if step == 1234 else 1 / (step + 1)}, step=step)
        for value in (3.0, 1.0, 2.0):
            job.log({"stepless": value, "loss": -1.0})
        """
    any_lab.ok("run", toy.write_one_stage(any_lab, body))
    with any_lab.open_registry() as registry, registry.db.read() as connection:
        yield lambda *args: load_curves(
            connection, lookup.resolve_version(connection, "one"), [1, 2], *args
        ).get(1)


def test_a_spike_survives_and_a_narrow_window_has_every_point(curve_reader):
    full_curve = curve_reader("loss", 100)
    assert (
        len(full_curve.steps) <= 102
        and full_curve.steps[full_curve.values.argmax()] == 1234
        and full_curve.values.min() > 0
    )
    assert list(curve_reader("loss", 100, (1230.5, 1240)).steps) == list(range(1230, 1242))
    assert (list(curve_reader("stepless", 100).steps), list(curve_reader("stepless", 100).values)) == (
        [0, 1, 2],
        [3, 1, 2],
    )
    assert curve_reader("never logged", 100) is None


def test_a_curve_over_the_memory_limit_is_thinned_like_a_short_one(curve_reader, monkeypatch):
    ranges = [(-np.inf, np.inf), (1230.5, 1240), (100, 900), (1, 1), (0.5, 0.6), (9000, 9001)]
    expected = {
        (name, step_range): curve_reader(name, 100, step_range)
        for name in ("loss", "stepless")
        for step_range in ranges
    }
    monkeypatch.setattr(curves, "MAX_BUFFERED_POINTS", 2)
    for (name, step_range), expected_curve in expected.items():
        streamed_curve = curve_reader(name, 100, step_range)
        is_shared = np.isin(streamed_curve.steps, expected_curve.steps)
        assert (
            list(streamed_curve.steps[is_shared]) == list(expected_curve.steps)
            and len(streamed_curve.steps) <= 200
        )
        assert list(streamed_curve.values[is_shared]) == list(expected_curve.values)
        assert expected_curve.means is None or list(streamed_curve.means[is_shared]) == list(
            expected_curve.means
        )
