"""The data loader of the early-exit studies, which their protocols name in the `[data]` table."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from runners.earlyexit.backbone import files
from runners.earlyexit.backbone.prompt import load_tokenizer, truncate_message
from runners.earlyexit.data import toxicchat
from runners.earlyexit.data.messages import Message, extract_messages, format_column_name
from runners.earlyexit.data.splits import SplitSize, deduplicate_messages, draw_splits, validate_split_size
from runners.earlyexit.data.table import read_table
from sealbook import Arrays, Data, InputError


def load(
    path: str | None = None,
    *,
    model: str,
    train: SplitSize,
    tune: SplitSize,
    calibration: SplitSize,
    test: SplitSize,
    max_tokens: int = 256,
    dataset: str = "file",
    text_column: object = None,
    label_column: object = None,
    positive: object = None,
    seed: int = 0,
    encoding: object = None,
    sheet: object = None,
    header: bool = True,
    skip_spilled: bool = False,
) -> Data:
    """Load labelled messages, and return the splits `train`, `tune`, `calibration` and `test`.

    Each split has the columns `id`, `text` and `label`. The parameter with a split's name gives its size, as
    one number or as `[negative, positive]` counts.

    Args:
        path: A file of labelled messages. For ToxicChat, a directory of its files, or None to download them.
        model: The language model's directory or Hugging Face name.
        max_tokens: The number of tokens to which a message is truncated. Messages that are equal after
            truncation count as duplicates.
        dataset: "toxicchat" to use the ToxicChat data set when `path` is not a file.
        text_column: The column that holds the messages, or None to infer it.
        label_column: The column that holds the labels, or None to infer it.
        positive: The label value or values of the positive class, or None to infer them.
        seed: The seed that divides a file's messages into splits.
        encoding: The encoding of a text file. The default is UTF-8.
        sheet: The name of the sheet to read from a spreadsheet file.
        header: Whether a delimited file or a sheet has a header row.
        skip_spilled: Whether to skip rows that have cells beyond the last column, instead of raising an
            error.
    """
    files.require_transformers()
    requested_sizes = {"test": test, "calibration": calibration, "tune": tune, "train": train}
    sizes = {split: validate_split_size(split, size) for split, size in requested_sizes.items()}
    if type(max_tokens) is not int or max_tokens < 1:
        raise InputError(f"data.max_tokens is {max_tokens!r}. Give a whole number above zero.")
    for name, value in (("header", header), ("skip_spilled", skip_spilled)):
        if not isinstance(value, bool):
            raise InputError(f"data.{name} is {value!r}. Give true or false.")
    source = files.ModelSource.parse(str(model))

    facts: dict[str, Any]
    if dataset == "toxicchat" and (path is None or Path(path).is_dir()):
        directory = Path(path) if path else toxicchat.download_toxicchat()
        splits, repeats = toxicchat.build_published_splits(directory, sizes)
        seen_before = toxicchat.describe_use_in_published_study(directory / toxicchat.FILES["test"])
        facts = {"repeats_removed": repeats, "starts_as_published": toxicchat.starts_as_published(splits)}
    elif path is None:
        raise InputError("This study needs labelled messages. Pass a file of them, such as a CSV, as --data.")
    else:
        table = read_table(
            Path(path),
            encoding=_to_optional_text(encoding),
            sheet=_to_optional_text(sheet),
            header=header,
            skip_spilled=skip_spilled,
        )
        labelled_messages = extract_messages(
            table, _to_optional_text(text_column), _to_optional_text(label_column), positive
        )
        text_index, label_index = labelled_messages.columns
        seen_before = toxicchat.describe_use_in_published_study(
            Path(path), table.header, table.header[text_index]
        )
        tokenizer = cache(lambda: load_tokenizer(source.fetch_directory()))
        messages = deduplicate_messages(
            labelled_messages.messages, lambda t: truncate_message(tokenizer(), t, max_tokens), max_tokens
        )
        splits = draw_splits(messages, sizes, labelled_messages.class_names, seed)
        facts = {
            "safe": labelled_messages.class_names[0].replace('"', ""),
            "block": labelled_messages.class_names[1].replace('"', ""),
            "repeats_removed": len(labelled_messages.messages) - len(messages),
            "incomplete_rows": labelled_messages.incomplete_count,
            "spilled_rows": table.spilled_count,
            "text_column": format_column_name(table, text_index).replace('"', ""),
            "label_column": format_column_name(table, label_index).replace('"', ""),
        }
    return Data(_build_split_arrays(splits, source, max_tokens), facts=facts, seen_before=seen_before)


def _to_optional_text(option: object) -> str | None:
    """Return `option` as a string, or None if it is None.

    The command line's `--set` parses a column or sheet name such as 2024 as a number.
    """
    return None if option is None else str(option)


def _build_split_arrays(
    splits: Mapping[str, list[Message]], source: files.ModelSource, max_tokens: int
) -> dict[str, Arrays]:
    arrays: dict[str, Arrays] = {
        split: {
            "id": np.array([message.id for message in splits[split]], dtype=object),
            "text": np.array([message.text for message in splits[split]], dtype=object),
            "label": np.array([message.label for message in splits[split]], dtype=np.int64),
        }
        for split in ("train", "tune", "calibration", "test")
    }
    # The model's tokenizer decides which messages are repeats, so the model is a loader argument, and is
    # stored in the train split for the stages to read. That also puts a local model's digest into every job's
    # key, so editing its weights makes the jobs run again.
    model_settings = json.dumps(
        {"model": str(source), "max_tokens": max_tokens, "digest": source.compute_local_digest()}
    )
    arrays["train"]["reader"] = np.full(len(splits["train"]), model_settings, dtype=object)
    return arrays
