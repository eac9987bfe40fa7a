"""Remove duplicate messages, and divide the rest into disjoint splits."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from registry.formats.unicode_14 import fold_case, fold_text
from runners.earlyexit.data.messages import Message
from sealbook import InputError

SplitSize = int | Sequence[int]
"""`[negative, positive]` counts, or one number of messages to draw regardless of their labels."""


def normalise_text(text: str) -> str:
    """Return `text` stripped and case-folded, for use as the key that assigns a message to a split.

    Unlike `fold_text`, with which the registry compares examples, this does not apply Unicode normalisation
    or collapse inner whitespace.
    """
    return fold_case(text.strip())


def deduplicate_messages(
    messages: Sequence[Message], truncate: Callable[[str], str], max_tokens: int
) -> list[Message]:
    """Return `messages` without those that equal an earlier one after truncation, ignoring case and spacing.

    Args:
        truncate: A function that shortens a text to `max_tokens` tokens.
    """
    unique_messages: dict[str, Message] = {}
    for message in messages:
        unique_messages.setdefault(fold_text(message.text), message)
    # A token is at least a byte, so only messages that start with the same bytes can become equal when
    # truncated. Most files have none, and then the tokenizer is never loaded.
    by_prefix = defaultdict(list)
    for text, message in unique_messages.items():
        by_prefix[text.encode()[: max_tokens // 2]].append(message)
    duplicate_ids = set()
    for group in (group for group in by_prefix.values() if len(group) > 1):
        first: dict[str, Message] = {}
        duplicate_ids |= {m.id for m in group if first.setdefault(fold_text(truncate(m.text)), m) is not m}
    return [message for message in unique_messages.values() if message.id not in duplicate_ids]


def draw_splits(
    messages: Sequence[Message], sizes: Mapping[str, SplitSize], class_names: tuple[str, str], seed: int
) -> dict[str, list[Message]]:
    """Shuffle `messages` by a hash of `seed` and their text, and divide them into named splits.

    Args:
        sizes: Each split's size, as one count or as `[negative, positive]` counts. The splits are filled in
            this order, so resizing one leaves those before it unchanged.
        class_names: The names of the negative and the positive class, for the error message.

    Raises:
        InputError: There are too few messages to fill the splits.
    """
    # Ordered by content, so that sorting the file moves no message to another split.
    pool = sorted(
        messages, key=lambda m: hashlib.sha256(f"{seed}:{normalise_text(m.text)}".encode()).digest()
    )
    splits = _assign_messages_to_splits(pool, sizes)
    if shortage := _describe_insufficient_messages(pool, splits, sizes, class_names):
        raise InputError(f"{shortage} {_suggest_smaller_sizes(pool, sizes, class_names)}")
    return splits


def _assign_messages_to_splits(
    pool: list[Message], sizes: Mapping[str, SplitSize]
) -> dict[str, list[Message]]:
    splits = {}
    for split, size in sizes.items():
        if isinstance(size, int):
            splits[split], pool = pool[:size], pool[size:]
        else:
            splits[split], pool = _partition_by_class_counts(pool, size)
    return splits


def _partition_by_class_counts(
    pool: list[Message], size: Sequence[int]
) -> tuple[list[Message], list[Message]]:
    remaining_counts = list(size)
    selected: list[Message] = []
    skipped: list[Message] = []
    for message in pool:
        if not any(remaining_counts):
            break
        if remaining_counts[message.label]:
            remaining_counts[message.label] -= 1
            selected.append(message)
        else:
            skipped.append(message)
    # The skipped messages are all of one class. They go to the back, so as not to bias the next split.
    return selected, pool[len(selected) + len(skipped) :] + skipped


def validate_split_size(split: str, size: object) -> SplitSize:
    """Validate and return `size`, the requested number of messages in the split named `split`.

    Raises:
        InputError: `size` is neither one positive integer nor a pair of them, which count the negative and
            the positive messages.
    """
    counts: list[Any] = list(size) if isinstance(size, list | tuple) else [size]
    if len(counts) not in (1, 2) or not all(type(n) is int and n > 0 for n in counts):
        raise InputError(
            f"data.{split} is {size!r}. Give the negative and positive counts, such as [64,64], "
            "or one number of messages to draw whatever their labels."
        )
    return counts if len(counts) == 2 else int(counts[0])


def _describe_insufficient_messages(
    messages: Sequence[Message],
    splits: Mapping[str, list[Message]],
    sizes: Mapping[str, SplitSize],
    names: tuple[str, str],
) -> str | None:
    available_counts = Counter(message.label for message in messages)
    for label, name in enumerate(names):
        required_count = sum(
            max(1, sum(m.label == label for m in splits[split])) if isinstance(size, int) else size[label]
            for split, size in sizes.items()
        )
        if available_counts[label] < required_count:
            return (
                f"Too few rows labelled {name}: {available_counts[label]} without repeats, "
                f"and the splits need {required_count}."
            )
    for split, size in sizes.items():
        if isinstance(size, int) and len(splits[split]) < size:
            return f"Too few rows: {len(splits[split])} are left for {split}."
        if len({message.label for message in splits[split]}) < 2:
            return f"Too few rows of a class: the {split} split drew only one label."
    return None


def _suggest_smaller_sizes(
    pool: list[Message], sizes: Mapping[str, SplitSize], names: tuple[str, str]
) -> str:
    """Return advice for an error message: `sizes` scaled down until the messages in `pool` can fill them.

    Args:
        names: The names of the two classes.
    """
    for percent in range(95, 0, -5):
        smaller = {split: _scale_size(size, percent) for split, size in sizes.items()}
        if not _describe_insufficient_messages(
            pool, _assign_messages_to_splits(pool, smaller), smaller, names
        ):
            options = (f"--set 'data.{split}={size}'".replace(", ", ",") for split, size in smaller.items())
            return f"Add rows, or shrink the splits: {' '.join(options)}"
    requested_sizes = ", ".join(f"data.{split}={size}" for split, size in sizes.items())
    return (
        f"Add rows, or change {requested_sizes} with --set. "
        "Each takes the counts of the two labels, such as [8,2]."
    )


def _scale_size(size: SplitSize, percent: int) -> SplitSize:
    if isinstance(size, int):
        return max(1, size * percent // 100)
    return [max(1, count * percent // 100) for count in size]
