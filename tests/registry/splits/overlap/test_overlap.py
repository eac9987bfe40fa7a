import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.formats.arrays import decode_arrays, encode_arrays
from registry.formats.example_digests_v2 import encode_digest_file, read_digest_file
from registry.splits.overlap.columns import ColumnDigests, SplitDigests
from registry.splits.overlap.rules import find_shared_examples

rng = np.random.default_rng(0)
SPLIT = {
    "image": rng.integers(0, 128, (40, 3, 3)),
    "label": rng.integers(0, 3, 40),
    "text": np.array([f"message {i}" for i in range(40)], dtype=object),
}


def build_examples(split, identity=None, exact=()):
    content = encode_arrays(split)
    columns = {
        layout.name: ColumnDigests(layout, digests, lambda name=layout.name: decode_arrays(content)[name])
        for layout, digests in read_digest_file(encode_digest_file(content))
    }
    return SplitDigests(columns, tuple(identity or sorted(split)), exact)


def compute_shared_mask(split, other, opened=False):
    return np.isin(np.arange(split.example_count), find_shared_examples(split, other, opened=opened).indices)


def count_shared_examples(split, other, opened=False):
    return int(compute_shared_mask(build_examples(split), build_examples(other), opened).sum())


def select_rows(split, rows):
    return {name: np.asarray(column)[rows] for name, column in split.items()}


def add_row_numbers(split, start=0):
    return split | {"row": start + np.arange(len(next(iter(split.values()))))}


def generate_census(row_count, seed):
    """Return categorical columns of which none identifies a row alone, though together they mostly do."""
    generator = np.random.default_rng(seed)
    return {
        f"c{i}": generator.integers(0, levels, row_count) for i, levels in enumerate([60, 15, 8, 6, 5, 2, 2])
    }


parametrize_opened = pytest.mark.parametrize("opened", [False, True])


@given(
    st.lists(st.integers(0, 39), min_size=1, unique=True),
    st.sampled_from(["uint8", "int16", "int64", "float16", "float32", "float64"]),
    st.booleans(),
    st.booleans(),
)
def test_a_recast_renamed_or_flattened_copy_is_recognised_example_by_example(rows, dtype, renamed, flattened):
    image = SPLIT["image"][rows].astype(dtype)
    columns = [image.reshape(len(rows), -1) if flattened else image, SPLIT["label"][rows].astype(dtype)]
    copy = dict(zip("abc" if renamed else SPLIT, [*columns, SPLIT["text"][rows].astype(str)], strict=True))
    assert np.flatnonzero(
        compute_shared_mask(build_examples(SPLIT), build_examples(copy))
    ).tolist() == sorted(rows)
    assert compute_shared_mask(build_examples(copy), build_examples(SPLIT)).all()


def test_real_numbers_match_across_precisions_and_signs_of_zero():
    x = np.array([[0.1, -0.0], [np.nan, 1e-3], [np.inf, 2.5]])
    assert compute_shared_mask(
        build_examples({"x": x}), build_examples({"x": (x + 0.0).astype("float32")})
    ).all()


def test_half_precision_ids_as_text_and_recoded_labels_do_not_hide_a_copy():
    real = {"x": rng.normal(size=(40, 3)), "y": SPLIT["label"]}
    assert compute_shared_mask(
        build_examples(real), build_examples(real | {"x": real["x"].astype("float16")})
    ).all()
    assert compute_shared_mask(
        build_examples(real), build_examples(real | {"y": np.array(["a", "b", "c"])[real["y"]]})
    ).all()
    ids = np.arange(1000, 1040)
    assert compute_shared_mask(build_examples({"id": ids}), build_examples({"id": ids.astype(str)})).all()


def test_added_or_dropped_columns_and_other_identities_do_not_hide_a_copy():
    for copy in (
        build_examples(add_row_numbers(SPLIT)),
        build_examples({"pixels": SPLIT["image"]}),
        build_examples(SPLIT, ["text"]),
    ):
        assert compute_shared_mask(build_examples(SPLIT), copy).all()
        assert compute_shared_mask(copy, build_examples(SPLIT)).all()


def test_new_labels_make_new_examples_unless_identity_says_otherwise():
    relabelled = SPLIT | {"label": SPLIT["label"] + 1}
    assert not compute_shared_mask(build_examples(SPLIT), build_examples(relabelled)).any()
    assert compute_shared_mask(build_examples(SPLIT, ["image"]), build_examples(relabelled)).all()


def test_unrelated_data_shares_nothing_through_its_labels_or_row_numbers():
    other = {"features": rng.normal(size=(40, 9)), "label": SPLIT["label"], "row": np.arange(40)}
    assert not compute_shared_mask(build_examples(SPLIT), build_examples(other)).any()
    assert not compute_shared_mask(build_examples(SPLIT), build_examples(other, ["row"])).any()


def test_the_last_pixel_tells_two_examples_apart():
    changed = SPLIT | {"image": SPLIT["image"].copy()}
    changed["image"][-1, -1, -1] += 1
    assert compute_shared_mask(build_examples(SPLIT), build_examples(changed)).tolist() == [True] * 39 + [
        False
    ]


def test_an_opened_example_with_a_renumbered_label_has_still_been_seen():
    assert count_shared_examples(SPLIT, SPLIT | {"label": SPLIT["label"] + 1}, opened=True) == 40


def test_an_opened_table_is_recognised_although_any_one_column_was_rescaled():
    table = {name: rng.normal(size=50) for name in "abcd"}
    for name in table:
        assert count_shared_examples(table, table | {name: table[name] * 3}, opened=True) == 50
    assert count_shared_examples(table, table | {name: table[name] * 3 for name in "ab"}, opened=True) == 0


@given(st.lists(st.integers(0, 39), min_size=1, unique=True), st.sampled_from([0, 1, 10**6]), st.booleans())
def test_each_match_is_the_example_that_was_copied_whatever_its_new_row_number(rows, start, opened):
    matches = find_shared_examples(
        build_examples(add_row_numbers(select_rows(SPLIT, rows), start)),
        build_examples(add_row_numbers(SPLIT)),
        opened=opened,
    )
    assert (matches.indices.tolist(), matches.other_indices.tolist()) == (list(range(len(rows))), rows)


@given(st.integers(0, 2**32), st.integers(30, 300), st.integers(30, 300), st.booleans())
def test_independent_samples_share_nothing_through_row_numbers_times_and_labels(seed, n, m, opened):
    generator = np.random.default_rng(seed)

    def generate_sample(size):
        hours = np.arange(size)
        calendar = {"time": 1_700_000_000 + 3600 * hours, "hour": hours % 24, "day": hours // 24}
        return add_row_numbers(
            calendar | {"value": generator.normal(size=size), "y": generator.integers(0, 2, size)}
        )

    assert count_shared_examples(generate_sample(n), generate_sample(m), opened) == 0


@parametrize_opened
def test_a_table_of_categories_is_recognised_without_its_row_numbers(opened):
    people = generate_census(2000, seed=1)
    subset = add_row_numbers(select_rows(people, slice(1500, None)))
    assert count_shared_examples(subset, add_row_numbers(people), opened) == 500


@parametrize_opened
@pytest.mark.parametrize("n", [50, 2000, 50_000])
def test_rows_with_coincidentally_equal_values_are_distinguished_by_their_ids(opened, n):
    assert (
        count_shared_examples(
            add_row_numbers(generate_census(n // 4, seed=1), start=n),
            add_row_numbers(generate_census(n, seed=2)),
            opened,
        )
        == 0
    )


@parametrize_opened
def test_small_categories_in_unrelated_data_do_not_match(opened):
    survey = {name: rng.integers(0, 3, 40) for name in ("a", "b", "label")}
    pictures = SPLIT | {name: rng.integers(0, 3, 40) for name in ("c", "d")}
    assert (
        count_shared_examples(survey, pictures, opened)
        == count_shared_examples(pictures, survey, opened)
        == 0
    )
    assert (
        count_shared_examples(add_row_numbers({"label": SPLIT["label"]}), add_row_numbers(SPLIT), opened) == 0
    )


@parametrize_opened
def test_another_question_about_a_passage_is_another_example(opened):
    questions = {"passage": SPLIT["text"], "question": [f"Who did thing {i}?" for i in range(40)]}
    other = questions | {"question": [f"Why was thing {i} done?" for i in range(40)]}
    assert count_shared_examples(questions, other, opened) == 0


@parametrize_opened
def test_a_constant_prompt_column_does_not_affect_matching(opened):
    split = {"text": SPLIT["text"], "prompt": ["Is this spam?"] * 40}
    assert count_shared_examples(split, split | {"text": [f"letter {i}" for i in range(40)]}, opened) == 0
    assert count_shared_examples(split, split | {"prompt": ["Spam or not?"] * 40}, opened) == 40


@parametrize_opened
def test_later_windows_of_a_series_are_new_although_it_is_often_flat(opened):
    series = rng.normal(size=1000) * (np.arange(1000) % 100 < 70)
    windows = np.lib.stride_tricks.sliding_window_view(series, 9)
    data = {"t": np.arange(len(windows)), "past": windows[:, :-1], "next": windows[:, -1]}
    assert (
        count_shared_examples(select_rows(data, slice(800, None)), select_rows(data, slice(800)), opened) == 0
    )


@parametrize_opened
def test_the_same_days_of_another_year_are_new(opened):
    days = np.arange(720)
    data = {"t": days, "month": days // 30 % 12, "day": days % 30, "rain": rng.integers(0, 2, 720)}
    assert (
        count_shared_examples(select_rows(data, slice(360, None)), select_rows(data, slice(360)), opened) == 0
    )


def test_times_cast_to_float32_are_recognised_inside_a_matrix_too():
    x = np.column_stack([rng.integers(1_600_000_000, 1_700_000_000, 40), rng.normal(size=40)])
    assert (
        count_shared_examples({"x": x.astype("float32")}, {"x": x})
        == count_shared_examples({"x": x}, {"x": x.astype("float32")})
        == 40
    )


def test_a_table_that_was_read_as_text_is_the_same_table():
    table = {"a": rng.normal(size=40), "b": rng.normal(size=40).round(2), "y": SPLIT["label"]}
    assert count_shared_examples({name: column.astype(str) for name, column in table.items()}, table) == 40


@given(st.lists(st.integers(-(2**63), 2**63 - 2), min_size=1, unique=True), st.booleans())
def test_integers_match_exactly_as_numbers_and_as_text(ids, as_text):
    other = [value + 1 for value in ids]
    id_examples = build_examples({"id": [str(value) for value in ids] if as_text else ids})
    assert compute_shared_mask(id_examples, build_examples({"id": other})).tolist() == [
        value in other for value in ids
    ]


@pytest.mark.parametrize(
    ("a", "b"),
    [("2301.12345", "2301.12346"), ("12e345", "98e765"), ("-1", str(2**64 - 1)), ("9" * 30, "9" * 29 + "8")],
)
def test_ids_that_look_like_close_numbers_stay_apart(a, b):
    assert count_shared_examples({"id": [a]}, {"id": [b]}) == 0


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("Straße", "STRASSE"),
        ("cafe\u0301", "café"),
        ("\ufb01n", "fin"),
        (" a\u00a0 b\n", "a b"),
        ("007", "7"),
    ],
)
def test_text_is_folded_unless_its_column_is_exact(a, b):
    assert count_shared_examples({"text": [a]}, {"text": [b]}) == 1
    exact = build_examples({"text": [a, b]}, exact=["text"])
    assert compute_shared_mask(exact, build_examples({"text": [b]})).tolist() == [False, True]


def test_two_data_sets_that_both_number_their_examples_are_unrelated():
    original = build_examples(add_row_numbers({"x": rng.normal(size=(40, 5)), "y": SPLIT["label"]}), ["row"])
    unrelated = {"x": rng.normal(size=(40, 9)), "y": rng.integers(0, 3, 40)}
    assert not compute_shared_mask(
        original, build_examples(add_row_numbers(unrelated), ["row"]), opened=True
    ).any()
    rescaled = {"x": rng.normal(size=(40, 5)), "y": rng.normal(size=40)}
    reshaped = {"components": rng.normal(size=(40, 2)), "label": SPLIT["label"]}
    for copy in (rescaled, reshaped):
        assert compute_shared_mask(original, build_examples(add_row_numbers(copy), ["row"])).all()


def test_new_ids_do_not_hide_an_opened_split():
    first, second = (build_examples(add_row_numbers(SPLIT, start), ["row"]) for start in (0, 100))
    assert compute_shared_mask(first, second, opened=True).all()


COARSE_FEATURE_GENERATORS = {
    "rounded reals": lambda draw: {name: (draw.normal(size=100) / 2).round(2) for name in "abc"},
    "yes or no": lambda draw: {"x": draw.integers(0, 2, (100, 14))},
    "counts": lambda draw: {"x": draw.poisson(3, (100, 5))},
}


@parametrize_opened
@pytest.mark.parametrize("features", COARSE_FEATURE_GENERATORS.values(), ids=COARSE_FEATURE_GENERATORS)
def test_a_coincidence_in_coarse_values_is_no_overlap_between_examples_with_other_ids(features, opened):
    generator = np.random.default_rng(0)
    for _ in range(20):
        first, second = (features(generator) | {"y": generator.integers(0, 2, 100)} for _ in range(2))
        assert count_shared_examples(add_row_numbers(first, start=100), add_row_numbers(second), opened) == 0


def test_one_copied_row_of_many_small_numbers_is_detected_whatever_its_row_number():
    pixels = {f"p{i}": rng.integers(0, 16, 200) for i in range(64)}
    assert (
        count_shared_examples(
            add_row_numbers(select_rows(pixels, slice(149, None))),
            add_row_numbers(select_rows(pixels, slice(150))),
        )
        == 1
    )


@pytest.mark.parametrize("coding", [[1, 2], [1, 0], ["no", "yes"]], ids=str)
@pytest.mark.parametrize("features", [generate_census(500, seed=1), {"id": [f"img{i}" for i in range(500)]}])
def test_an_opened_table_of_categories_or_codes_is_recognised_with_other_labels(features, coding):
    labels = np.random.default_rng(5).integers(0, 2, 500)
    recoded = select_rows(features | {"y": np.array(coding)[labels]}, slice(100, 300))
    assert count_shared_examples(recoded, features | {"y": labels}, opened=True) == 200


def test_a_renumbered_copy_is_recognised_although_many_of_its_examples_are_doubled():
    doubled = select_rows({"x": rng.normal(size=(70, 5))}, np.arange(100) % 70)
    assert (
        count_shared_examples(
            add_row_numbers(select_rows(doubled, rng.permutation(100))), add_row_numbers(doubled), opened=True
        )
        == 100
    )


def test_an_id_still_counts_after_texts_became_embeddings_and_labels_became_numbers():
    texts = add_row_numbers({"text": SPLIT["text"], "topic": np.array(["a", "b", "c"])[SPLIT["label"]]})
    embedded = add_row_numbers({"x": rng.normal(size=(40, 5)), "y": SPLIT["label"]})
    assert compute_shared_mask(
        build_examples(embedded, ["row"]), build_examples(texts, ["row"]), opened=True
    ).all()
