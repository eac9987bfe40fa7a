import gzip
from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from analyses.halfdrop.galleries import GalleryRule, build_example_image_table, select_first_per_class
from tests.analyses.halfdrop.samples import make_random_outcomes


def test_the_fixed_panel_on_mnist_is_the_published_one(real_data):
    packed = (real_data / "mnist/t10k-labels-idx1-ubyte.gz").read_bytes()
    labels = np.frombuffer(gzip.decompress(packed), np.uint8, offset=8)
    published = [*range(65), 66, *range(68, 74), *range(75, 79), 81, 82, 84, 87, 88, 90, 91, 92, 98, 101, 102]
    published += [106, 110, 119, 120, 126, 127, 128, 134, 146, 177, 179, 181, 184]
    panel = select_first_per_class(labels, np.ones(10_000, bool), 10)
    assert np.flatnonzero(panel).tolist() == published


@settings(max_examples=40, deadline=None)
@given(st.integers(0, 999), st.integers(0, 15))
def test_a_gallery_matches_a_loop_over_the_examples(seed, subset):
    outcomes = make_random_outcomes(seed, n=60)
    probabilities = np.random.default_rng(seed).random((16, 60, 3))
    seen, expected = Counter(), []
    for index, label in enumerate(outcomes.labels):
        change = int(outcomes.predictions[subset, index] == label) - int(
            outcomes.predictions[0, index] == label
        )
        category = {-1: "harmed", 0: "unchanged", 1: "repaired"}[change]
        seen.update([label, (label, category)])
        in_panel, by_outcome = seen[label] <= 3, change != 0 and seen[label, category] <= 2
        if in_panel or by_outcome:
            expected.append((index, label, in_panel, by_outcome, category))

    gallery = build_example_image_table(outcomes, probabilities, subset, GalleryRule(panel=3, flipped=2))
    columns = (gallery[name] for name in ("index", "label", "in_panel", "picked_by_outcome", "category"))
    assert list(zip(*columns, strict=True)) == expected
    np.testing.assert_array_equal(gallery["probabilities"], probabilities[subset, gallery["index"]])
    np.testing.assert_array_equal(gallery["reference_ce"], outcomes.ce[0, gallery["index"]])
