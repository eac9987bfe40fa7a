import csv
from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from registry.splits.overlap.near_duplicates import find_near_duplicates

TEMPLATE = "You are a careful assistant. Read the question below, think step by step, and answer briefly: {}"


def generate_sentences(count, seed, word_count=20):
    word_ids = np.random.default_rng(seed).integers(0, 5000, (count, word_count))
    return [" ".join(f"w{word}" for word in row) for row in word_ids]


def compute_bigram_jaccard(a, b):
    first, second = (set(pairwise(text.split())) for text in (a, b))
    return len(first & second) / len(first | second)


@given(st.integers(0, 2**32), st.lists(st.sets(st.integers(0, 19), max_size=5), min_size=1, max_size=8))
def test_near_duplicates_match_a_brute_force_comparison(seed, edits):
    references = generate_sentences(30, seed)
    texts = [
        " ".join(
            f"new{text_index}x{i}" if i in edited_indices else word
            for i, word in enumerate(references[text_index].split())
        )
        for text_index, edited_indices in enumerate(edits)
    ]
    pairs = ((i, j) for i in range(len(texts)) for j in range(len(references)))
    assert find_near_duplicates(texts, references) == {
        i: j for i, j in pairs if compute_bigram_jaccard(texts[i], references[j]) >= 0.7
    }


def test_punctuation_and_a_prefix_do_not_hide_a_copy_even_without_spaces():
    references = [
        "The parcel arrived three days late, and the box was badly crushed.",
        "包裹晚了三天才到而且箱子被压坏了",
    ]
    texts = [
        "包裹晚了三天才到而且箱子被压坏了啊",
        "RT: the parcel arrived three days late and the box was badly crushed!!",
    ]
    assert find_near_duplicates(texts, references) == {0: 1, 1: 0}


def test_ids_and_short_labels_are_never_near_duplicates():
    for template in ("patient-{}-visit-1", "very positive {}", "images/train/cats/2024/03/cat_{}.png"):
        assert (
            find_near_duplicates(
                [template.format(i) for i in range(3)], [template.format(i) for i in range(3, 9)]
            )
            == {}
        )


def test_a_shared_template_is_ignored_but_a_copy_inside_it_is_detected():
    sums = [TEMPLATE.format(f"what is {a} plus {b}?") for a in range(20) for b in range(20)]
    assert find_near_duplicates(sums[::2], sums[1::2]) == {}
    references = generate_sentences(50, seed=1, word_count=12)
    texts = [*generate_sentences(10, seed=2, word_count=12), references[7] + " please"]
    assert find_near_duplicates(
        *([TEMPLATE.format(text) for text in side] for side in (texts, references))
    ) == {10: 7}


def test_a_text_that_development_data_repeats_is_no_template():
    references = generate_sentences(30, seed=1)
    assert find_near_duplicates([references[4] + " thanks"], references + [references[4]] * 50) == {0: 4}


def test_real_comments_are_seldom_near_duplicates_but_their_copies_are(real_data):
    with (real_data / "toxicity" / "toxicity_en.csv").open(encoding="utf-8") as file:
        comments = list(dict.fromkeys(row["text"] for row in csv.DictReader(file)))
    assert len(find_near_duplicates(comments[::2], comments[1::2])) <= 2
    long_indices = [index for index, comment in enumerate(comments) if len(comment.split()) >= 20]
    copies = [f"RT {comments[index].rsplit(maxsplit=1)[0]}" for index in long_indices]
    assert len(find_near_duplicates(copies, comments)) >= 0.98 * len(long_indices)
