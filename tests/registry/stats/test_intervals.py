import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from registry import Interval, interval, paired

# Per-seed values, then mean, low and high, as published by github.com/yaroslavvb/gradient-dissent.
PUBLISHED = """
-0.0460241 -0.0350656 -0.0794208 -0.0535035 -0.1108974 0.0038904
-0.0731524 -0.0385732 -0.0646745 -0.0588000 -0.1035705 -0.0140295
0.1075092 0.1244900 0.1513857 0.1277950 0.0728355 0.1827545
-0.0539772 -0.0804035 -0.0566313 -0.0636707 -0.0998191 -0.0275222
-0.0624617 -0.0499157 -0.0355691 -0.0493155 -0.0827429 -0.0158881
-0.0062333 -0.0026167 -0.0051667 -0.0046722 -0.0092886 -0.0000559
-0.0090500 -0.0074167 -0.0093667 -0.0086111 -0.0112107 -0.0060115
-0.0090500 -0.0077000 -0.0094333 -0.0087278 -0.0109895 -0.0064660
0.3316667 -0.2666667 0.3233333 0.1294444 -0.7227827 0.9816716
0.8466667 0.7383333 0.9266667 0.8372222 0.6024185 1.0720259
0.8400000 0.7633333 0.9650000 0.8561111 0.6032406 1.1089817
0.0074343 0.0180806 0.0122712 0.0125954 -0.0006465 0.0258372
0.0091332 0.0099874 -0.0035379 0.0051942 -0.0136214 0.0240099
0.0015933 0.0045434 0.0029256 0.0030208 -0.0006491 0.0066906
0.9082586 0.8617312 0.9845109 0.9181669 0.7641835 1.0721503
1.0132774 0.8743505 1.1086983 0.9987754 0.7060321 1.2915188
0.9617658 0.9867670 0.8928753 0.9471360 0.8263438 1.0679283
-0.1114699 -0.1136952 -0.1049278 -0.1100310 -0.1213522 -0.0987097
-0.1088892 -0.1083367 -0.1121536 -0.1097932 -0.1149173 -0.1046690
-0.1256839 -0.1151231 -0.1263290 -0.1223787 -0.1380083 -0.1067491
-0.1250605 -0.1295207 -0.1295891 -0.1280567 -0.1345032 -0.1216103
"""


@pytest.mark.parametrize("line", PUBLISHED.split("\n")[1:-1])
def test_published_intervals(line):
    numbers = [float(word) for word in line.split()]
    result = interval(numbers[:3])
    assert [result.mean, result.low, result.high] == pytest.approx(numbers[3:], abs=1e-6)


def test_missing_values_are_left_out_and_counted():
    assert interval([]) == Interval(None, None, None, 0, 0)
    assert interval([None, 2.0, math.nan]) == Interval(2.0, None, None, 1, 2)
    assert interval([1.0, None, 3.0]).high == pytest.approx(2 + 12.7062047364)


@given(st.lists(st.integers(-1000, 1000), min_size=2, max_size=30, unique=True))
def test_intervals_agree_with_scipy(values):
    result, expected = interval(values), stats.ttest_1samp(values, 0).confidence_interval()
    assert (result.low, result.high) == pytest.approx((expected.low, expected.high), abs=1e-6)


def test_pairs_go_by_seed_and_show_every_gap():
    assert paired({3: 5.0, 1: 2.0, 4: 1.0}, {1: 0.5, 2: 9.0, 3: 1.0}) == {1: 1.5, 2: None, 3: 4.0, 4: None}
