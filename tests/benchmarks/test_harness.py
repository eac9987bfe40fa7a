import math
from functools import partial

import pytest

from benchmarks.harness import Timing, check_agreement, report_speedup, time_interleaved


def test_the_order_of_implementations_rotates_each_round():
    calls = []
    timings = time_interleaved({name: partial(calls.append, name) for name in "abc"}, rounds=3)
    assert "".join(calls) == "abcbcacab"
    assert [(timing.name, len(timing.wall)) for timing in timings] == [("a", 3), ("b", 3), ("c", 3)]


@pytest.mark.parametrize(("target", "verdict"), [(3, "target 3x met"), (3.5, "target 3.5x MISSED")])
def test_the_ratio_is_the_median_over_rounds(capsys, target, verdict):
    report_speedup(Timing("ours", (1, 2, 1), (1, 1, 1)), Timing("theirs", (3, 4, 9), (2, 2, 2)), target)
    assert f"ratio 3.00x (2.00 to 9.00 in 3 rounds); {verdict}" in capsys.readouterr().out


@pytest.mark.parametrize("difference", [0.2, math.nan])
def test_results_that_disagree_end_the_benchmark(difference):
    with pytest.raises(SystemExit, match="disagree"):
        check_agreement("the gap", difference, 0.1)
