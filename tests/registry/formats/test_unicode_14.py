"""Folding and word boundaries are those of Python 3.11 (Unicode 14). Expected values come from there."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.formats import arrays, example_digests_v2
from registry.formats.hashing import hash_bytes
from registry.formats.unicode_14 import fold_case, fold_text
from registry.splits.overlap.near_duplicates import _extract_bigrams, find_near_duplicates

# Planes 4 to 13 are unassigned in every version so far, and 15 and 16 are for private use.
CODE_POINTS = [*range(0xD800), *range(0xE000, 0x40000), *range(0xE0000, 0xE1000)]
NEW_SINCE_14 = {
    "modifier letter": "\U0001e030",  # NFKC makes it a Cyrillic letter from Unicode 15
    "capital": "\ua7cb",  # has a lower case from Unicode 16
    "outlined letter": "\U0001ccd6",  # NFKC makes it "A" from Unicode 16
    "combining mark": "\U0001e08f",  # is reordered from Unicode 15
    "Kawi letter": "\U00011f04",  # matches \w from Unicode 15
}


@pytest.fixture(scope="module")
def every_character():
    """Each follows a letter and precedes two combining marks, so that composition and order show."""
    return " ".join(f"A{chr(code_point)}\u0323\u0301" for code_point in CODE_POINTS)


def test_every_character_folds_as_in_unicode_14(every_character):
    assert hash_bytes(fold_text(every_character).encode())[:16] == "e164cba7aa8e0af1"
    assert hash_bytes(fold_case(every_character).encode())[:16] == "7d39a71498f94f70"


def test_every_character_is_a_letter_or_a_separator_as_in_unicode_14():
    pairs = _extract_bigrams(" ".join(f"a{chr(code_point)}b" for code_point in CODE_POINTS))
    assert hash_bytes("\n".join(sorted(pairs)).encode())[:16] == "1fe267ffd110db25"


@given(st.text(), st.sampled_from(sorted(NEW_SINCE_14.values())), st.text())
def test_a_newer_character_is_kept_and_combines_with_no_neighbour(before, character, after):
    expected = fold_text(f"{before}|")[:-1] + character + fold_text(f"|{after}")[1:]
    assert fold_text(before + character + after) == expected


def test_digests_of_texts_with_newer_characters():
    texts = np.array([f"Größe {character}\u0323" for character in NEW_SINCE_14.values()], dtype=object)
    assert (
        hash_bytes(example_digests_v2.encode_digest_file(arrays.encode_arrays({"text": texts})))[:16]
        == "3d0f2053bd60ab23"
    )


def test_newer_letters_separate_words_in_the_search_for_near_duplicates():
    words = ["the", "parcel", "arrived", "three", "days", "late", "and", "badly", "crushed"]
    assert find_near_duplicates([NEW_SINCE_14["Kawi letter"].join(words)], [" ".join(words)]) == {0: 0}
