import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from registry.formats.example_digests_v2 import DEFAULT_VARIANT, EXACT_VARIANT, digest_column

numerals = st.one_of(st.integers(), st.floats(), st.decimals()).map(str)
texts = st.one_of(st.text(), st.text("0123456789+-.e ", max_size=8), numerals)


def compute_digests(cells, dtype=object, variant=DEFAULT_VARIANT):
    by_variant = digest_column("column", np.array(cells, dtype))[1]
    return by_variant.get(variant, by_variant[DEFAULT_VARIANT]).tolist()


@given(st.lists(texts, min_size=1), st.sampled_from([DEFAULT_VARIANT, EXACT_VARIANT]))
def test_the_digest_of_a_text_does_not_depend_on_its_neighbours(cells, variant):
    assert compute_digests(cells, variant=variant) == [
        compute_digests([cell], variant=variant)[0] for cell in cells
    ]


@given(st.lists(st.floats(), min_size=1))
def test_the_digest_of_a_number_does_not_depend_on_its_neighbours(cells):
    assert compute_digests(cells, float) == [compute_digests([cell], float)[0] for cell in cells]


@given(st.lists(texts, min_size=1, unique=True))
def test_exact_digests_tell_all_texts_apart(cells):
    assert len(set(compute_digests(cells, variant=EXACT_VARIANT))) == len(cells)


@given(st.integers(-(2**24), 2**24))
def test_an_integer_has_one_digest_however_it_is_written(value):
    as_numbers = [compute_digests([value], dtype) for dtype in ("int32", "int64", "float32", "float64")]
    as_texts = [
        compute_digests([text]) for text in (f"{value}", f" {value:+} ", f"{value:012}", f"{value}.0")
    ]
    assert all(
        actual == compute_digests([str(value)], variant=EXACT_VARIANT) for actual in as_numbers + as_texts
    )


@given(st.lists(st.datetimes(), min_size=1))
def test_a_datetime_has_the_digest_of_its_iso_text(times):
    iso_texts = [time.isoformat().removesuffix("T00:00:00") for time in times]
    assert compute_digests(times, "datetime64[us]") == compute_digests(iso_texts)


def test_datetimes_at_the_ends_of_their_range_have_digests():
    assert compute_digests(["9999-12-31", "0001-01-01"], "datetime64[us]") == compute_digests(
        ["9999-12-31", "0001-01-01"]
    )
    earliest = ["1677-09-21T00:12:43.145224193"]
    assert compute_digests(earliest, "datetime64[ns]") == compute_digests(earliest)


def test_a_missing_cell_has_the_digest_of_empty_text():
    assert compute_digests([None, "a"]) == compute_digests(["", "a"])
    assert compute_digests(["NaT"], "datetime64[ns]") == compute_digests([""])


def test_a_wide_cell_has_the_same_digest_in_any_part_of_a_large_split():
    images = np.random.default_rng(0).integers(0, 256, (200, 784))
    assert compute_digests(images, "uint8")[150:] == compute_digests(images[150:], "float32")
    assert len(set(compute_digests([[1, 2], [2, 1], [0, 3], [3, 0]], int))) == 4
