"""Detects near-duplicate texts: those that share most of their word bigrams.

The search is exact and not approximate, because `sealbook audit` must reproduce its result. An inverted index
finds the candidates. It holds only the bigrams that occur in at most `TEMPLATE_TEXTS` texts, which keeps the
running time linear in the amount of text.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise

from registry.formats.unicode_14 import fold_text, get_unassigned_pattern

Bigrams = frozenset[str]

MAX_CHARACTERS = 5_000_000  # in the texts that are compared; more would add seconds to every run
MIN_WORDS = 8
SIMILARITY = 0.7
# Bigrams that many texts have are a template or common wording. The rare ones must be similar too.
TEMPLATE_TEXTS = 10
RARE_SIMILARITY, MIN_RARE_BIGRAMS = 0.5, 4

# Thai, Japanese and Chinese put no spaces between words, so there each character counts as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED}]")
_WORD = re.compile(f"[{_UNSPACED}]|[^\\W{_UNSPACED}]+")


def find_near_duplicates(texts: Sequence[str], others: Sequence[str]) -> dict[int, int]:
    """Find the strings in `texts` that share most of their word bigrams with a string in `others`.

    Returns:
        A map from the index of each such string in `texts` to the index of the most similar one in `others`.
    """
    bigrams = [_extract_bigrams(fold_text(text)) for text in (*texts, *others)]
    counts = Counter(chain.from_iterable(set(bigrams)))  # duplicates count once
    max_count = min(TEMPLATE_TEXTS, max(2, len(bigrams) // 2))
    common = {bigram for bigram, count in counts.items() if count > max_count}
    rare_bigrams = {
        index: rare
        for index, text_bigrams in enumerate(bigrams)
        if len(rare := text_bigrams - common) >= MIN_RARE_BIGRAMS
    }
    queries = [index for index in rare_bigrams if index < len(texts)]
    # Of several texts in `others` with the same bigrams, only the first is indexed.
    indexed = list(
        {bigrams[index]: index for index in reversed(rare_bigrams) if index >= len(texts)}.values()
    )
    if not (queries and indexed):
        return {}

    nearest = {}
    candidate_lists = _find_near_duplicate_candidates(
        [rare_bigrams[index] for index in queries], [rare_bigrams[index] for index in indexed]
    )
    for index, candidates in zip(queries, candidate_lists, strict=True):
        similarities = {
            other: similarity
            for other in sorted(indexed[candidate] for candidate in candidates)
            if _compute_jaccard_index(rare_bigrams[index], rare_bigrams[other]) >= RARE_SIMILARITY
            and (similarity := _compute_jaccard_index(bigrams[index], bigrams[other])) >= SIMILARITY
        }
        if similarities:
            nearest[index] = max(similarities, key=similarities.__getitem__) - len(texts)
    return nearest


def _extract_bigrams(text: str) -> Bigrams:
    if not text.isascii():
        text = get_unassigned_pattern().sub(_replace_unassigned_character, text)
    words = _WORD.findall(text)
    return frozenset(map(" ".join, pairwise(words)) if len(words) >= MIN_WORDS else ())


def _replace_unassigned_character(character: re.Match[str]) -> str:
    """Return the replacement for a matched `character` that Unicode 14 does not define.

    The replacement is a space, so that word boundaries do not depend on the interpreter's Unicode version. A
    character of a script that is written without spaces, such as Chinese, is returned unchanged.
    """
    return character[0] if _UNSPACED_CHARACTER.match(character[0]) else " "


def _find_near_duplicate_candidates(
    queries: Sequence[Bigrams], indexed: Sequence[Bigrams]
) -> Iterator[list[int]]:
    """For each bigram set in `queries`, yield the indices of the sets in `indexed` that may be similar.

    A set is a candidate if it shares at least `MIN_RARE_BIGRAMS` bigrams with the query. A query has no
    candidates if too few of its bigrams occur in `indexed` for any set to be similar enough.
    """
    queried_bigrams, indices_by_bigram = frozenset().union(*queries), defaultdict(list)
    for index, bigrams in enumerate(indexed):
        for bigram in bigrams & queried_bigrams:
            indices_by_bigram[bigram].append(index)
    shared_bigrams = frozenset(indices_by_bigram)
    for bigrams in queries:
        shared = bigrams & shared_bigrams
        if len(shared) < RARE_SIMILARITY * len(bigrams):  # no text can reach `RARE_SIMILARITY`
            yield []
            continue
        counts = Counter(chain.from_iterable(map(indices_by_bigram.__getitem__, shared)))
        yield [index for index, count in counts.items() if count >= MIN_RARE_BIGRAMS]


def _compute_jaccard_index(a: Bigrams, b: Bigrams) -> float:
    common = len(a & b)
    return common / (len(a) + len(b) - common)
