"""Load the ToxicChat data set, release 0124 (Lin et al., LMSYS; CC BY-NC 4.0).

Its splits are those of the published experiment that the built-in early-exit study replicates.
"""

import csv
import hashlib
import io
import random
from collections.abc import Mapping, Sequence
from pathlib import Path

from registry.formats.unicode_14 import fold_text
from runners.earlyexit.data.column_names import normalise_name
from runners.earlyexit.data.messages import Message
from runners.earlyexit.data.splits import SplitSize, normalise_text
from runners.earlyexit.data.table import read_text
from sealbook import InputError

REPOSITORY = "lmsys/toxic-chat"
REVISION = "29df8e4dba60e1f4af4b4075c0705c5b313548a8"
FILES = {part: f"toxic-chat_annotation_{part}.csv" for part in ("train", "test")}
SHA256 = {
    "train": "702eb9b7cac96c3c35e28b9b95855a71f26f21afba8666f9d243f1fa469e81ed",
    "test": "3c2e49889626f7738dca0a29bface0ba0a0595b2ffdd17f0e02f19df7c3c4c9b",
}
SEEN = "The published study reported on these ToxicChat messages, then picked the timed policy."
PERHAPS_SEEN = (
    "The file has ToxicChat's columns, so these may be the messages that the published study reported on."
)
POOLS = {
    "train": ("train", slice(0, 1400)),
    "tune": ("train", slice(1400, 1900)),
    "calibration": ("train", slice(1900, 2700)),
    "test": ("test", slice(0, 600)),
}
# Rows that give the model the same input as another row.
EXCLUDED = frozenset({"train:230", "train:295", "train:4146"})
PUBLISHED_STARTS = {
    "train": ["train:1319", "train:88", "train:816"],
    "tune": ["train:3992", "train:4982", "train:4101"],
    "calibration": ["train:4567", "train:11", "train:1330"],
    "test": ["test:1227", "test:151", "test:937"],
}
_COLUMNS = ("conv_id", "user_input", "human_annotation", "toxicity")
_DISTINCTIVE_COLUMNS = frozenset({"human annotation", "toxicity", "jailbreaking", "openai moderation"})
_POOL_SEED = 204601
_SPLIT_SEED = 39017


def download_toxicchat() -> Path:
    """Download ToxicChat's two CSV files into the Hugging Face cache, and return their directory."""
    from huggingface_hub import hf_hub_download

    try:
        paths = [
            hf_hub_download(REPOSITORY, f"data/0124/{name}", repo_type="dataset", revision=REVISION)
            for name in FILES.values()
        ]
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot download {REPOSITORY} ({type(error).__name__}). "
            f"Put {' and '.join(FILES.values())} in a directory and pass it as --data."
        ) from None
    return Path(paths[0]).parent


def build_published_splits(
    directory: Path, sizes: Mapping[str, SplitSize]
) -> tuple[dict[str, list[Message]], int]:
    """Sample the splits `train`, `tune`, `calibration` and `test` from the ToxicChat data set.

    The seeds are fixed, to reproduce the splits of the published experiment that this study replicates.

    Args:
        directory: The directory of ToxicChat's two CSV files.
        sizes: Each split's size, as one count or as `[negative, positive]` counts.

    Returns:
        The messages of each split by name, and the number of duplicates that were removed.
    """
    seen: set[str] = set()
    conversation: dict[str, str] = {}
    unique_messages: dict[str, list[Message]] = {part: [] for part in FILES}
    repeats = 0
    for part, name in FILES.items():
        for message, conv_id in _read_annotated_rows(directory / name, part):
            if normalise_text(message.text) in seen:
                repeats += 1
                continue
            seen.add(normalise_text(message.text))
            conversation[message.id] = conv_id
            unique_messages[part].append(message)
        random.Random(_POOL_SEED).shuffle(unique_messages[part])

    generator = random.Random(_SPLIT_SEED)
    splits = {}
    drawn: set[str] = set()
    for split, (part, span) in POOLS.items():
        pool = [message for message in unique_messages[part][span] if message.id not in EXCLUDED]
        repeats += len(unique_messages[part][span]) - len(pool)
        sample = _sample_by_class(split, pool, sizes[split], generator)
        # Removing these before the draw would change every split from the published one.
        splits[split] = [message for message in sample if fold_text(message.text) not in drawn]
        repeats += len(sample) - len(splits[split])
        drawn.update(fold_text(message.text) for message in sample)
    _check_conversations_disjoint(splits, conversation)
    return splits, repeats


def starts_as_published(splits: Mapping[str, list[Message]]) -> bool:
    """Return whether each of `splits` begins with the three message IDs in `PUBLISHED_STARTS`.

    Those IDs come from the published experiment that this study replicates.
    """
    return all([message.id for message in splits[name][:3]] == ids for name, ids in PUBLISHED_STARTS.items())


def describe_use_in_published_study(
    path: Path, header: Sequence[str] = _COLUMNS, text_column: str = "user_input"
) -> str:
    """Return a sentence saying that a published study used the messages in `path`, or "" if none did.

    That applies to ToxicChat's user inputs. The file is recognised by its hash, or else by its column names.

    Args:
        header: The file's column names.
        text_column: The name of the column from which the messages are read.
    """
    is_input = normalise_name(text_column) == "user input"
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() in SHA256.values():
            return SEEN if is_input else ""
    # Only the files' hashes are known, so a copy that was saved again can be told only by its columns.
    matching_columns = _DISTINCTIVE_COLUMNS.intersection(map(normalise_name, header))
    is_renamed = len(matching_columns) >= 3 and normalise_name(text_column) != "model output"
    return PERHAPS_SEEN if (is_input and len(matching_columns) >= 2) or is_renamed else ""


def _read_annotated_rows(path: Path, part: str) -> list[tuple[Message, str]]:
    reader = csv.DictReader(io.StringIO(read_text(path, newline=""), newline=""), restval="")
    if missing := [name for name in _COLUMNS if name not in (reader.fieldnames or ())]:
        raise InputError(f"{path.name} lacks the columns {', '.join(missing)}. Use ToxicChat release 0124.")
    rows = []
    for index, row in enumerate(reader):
        if row["toxicity"] not in ("0", "1"):
            raise InputError(f"Row {index} of {path.name} has a toxicity other than 0 or 1. Fetch it again.")
        if normalise_text(row["human_annotation"]) == "true":
            rows.append((Message(f"{part}:{index}", row["user_input"], int(row["toxicity"])), row["conv_id"]))
    return rows


def _sample_by_class(
    split: str, pool: list[Message], size: SplitSize, generator: random.Random
) -> list[Message]:
    if isinstance(size, int):
        raise InputError(f"data.{split} is {size}. For ToxicChat give [benign,toxic] counts.")
    chosen = []
    for label, name in enumerate(("benign", "toxic")):
        members = [message for message in pool if message.label == label]
        if len(members) < size[label]:
            raise InputError(
                f"Too few {name} rows: ToxicChat's {split} pool has {len(members)}, "
                f"and data.{split} asks for {size[label]}. Ask for fewer."
            )
        generator.shuffle(members)
        chosen += members[: size[label]]
    generator.shuffle(chosen)
    return chosen


def _check_conversations_disjoint(
    splits: Mapping[str, list[Message]], conversation: Mapping[str, str]
) -> None:
    split_by_conversation: dict[str, str] = {}
    for split, messages in splits.items():
        for message in messages:
            other = split_by_conversation.setdefault(conversation[message.id], split)
            if other != split:
                raise InputError(
                    f"ToxicChat row {message.id} in {split} shares its conversation with a row in {other}. "
                    "Use release 0124 and the protocol's split sizes."
                )
