import hashlib
import json
import random
import re
import shutil
import sys

import numpy as np
import pandas as pd
import pytest

from registry import InputError
from registry.formats.unicode_14 import fold_text
from runners.earlyexit.data import toxicchat
from runners.earlyexit.data.loader import load
from tests.runners.earlyexit.samples import make_messages, write_csv

SIZES = {"train": [8, 4], "tune": [3, 3], "calibration": [3, 3], "test": [2, 2]}


@pytest.fixture
def split_loader(tmp_path, llama_directory):
    def load_rows(rows, **options):
        return load(
            str(write_csv(tmp_path / "a.csv", rows)), **{"model": str(llama_directory)} | SIZES | options
        )

    return load_rows


def get_split_texts(data):
    return {name: split["text"].tolist() for name, split in data.splits.items()}


def test_splits_are_disjoint_and_have_the_requested_sizes(split_loader):
    rows = make_messages(40)
    data = split_loader(rows)
    assert {name: np.bincount(split["label"]).tolist() for name, split in data.splits.items()} == SIZES
    assert len({text for split in get_split_texts(data).values() for text in split}) == 28
    test = data.splits["test"]
    assert [rows[int(i.removeprefix("row:"))] for i in test["id"]] == list(
        zip(test["text"], test["label"], strict=True)
    )


def test_sorting_the_file_or_resizing_train_moves_no_held_out_message(split_loader):
    rows = make_messages(60)
    before = get_split_texts(split_loader(rows))
    assert get_split_texts(split_loader(sorted(rows, reverse=True))) == before
    assert get_split_texts(split_loader(rows, train=[10, 10]))["test"] == before["test"]


def test_a_single_size_draws_a_split_with_the_files_class_balance(split_loader):
    rows = [(f"message {i}", int(i % 10 == 0)) for i in range(2000)]
    labels = split_loader(rows, test=[50, 50], calibration=[500]).splits["calibration"]["label"]
    assert len(labels) == 500
    assert 30 <= labels.sum() <= 70  # Three standard deviations about 50.


def test_messages_that_are_identical_model_inputs_count_as_duplicates(split_loader):
    start = " the" * 20
    extra = [
        ("Same Words", 0),
        ("  same words ", 1),
        (f"a{start} kind", 0),
        (f"a{start} nasty", 0),  # Identical up to the token limit.
        (f"a{start[:48]} nasty", 0),  # The same prefix, but differs within the limit.
    ]
    assert split_loader(make_messages(40) + extra, max_tokens=16).facts["repeats_removed"] == 2
    assert split_loader(make_messages(40) + extra, max_tokens=64).facts["repeats_removed"] == 1


def test_messages_that_the_registry_takes_for_one_example_count_as_repeats(split_loader):
    extra = [("two words", 0), ("two\n words", 1), ("\uff54wo\u00a0words", 0)]
    assert len({fold_text(text) for text, _ in extra}) == 1
    assert split_loader(make_messages(40) + extra).facts["repeats_removed"] == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"train": [8, 30]}, 'labelled "1": 20 without repeats, and the splits need 38'),
        ({"train": 100}, "24 are left for train"),
        ({"tune": [3, 0]}, "data.tune is"),
        ({"header": "no"}, "Give true or false"),
        ({"max_tokens": 0}, "data.max_tokens"),
        ({"model": "./absent"}, "no model directory"),
    ],
)
def test_invalid_options_are_rejected_with_the_cause(split_loader, options, cause):
    with pytest.raises(InputError, match=cause):
        split_loader(make_messages(40), **options)


def test_the_options_of_a_file_reach_its_reader_and_the_facts_say_what_was_read(tmp_path):
    rows = [(i % 3, f"café {i}", *["spilled"] * (i == 5)) for i in range(90)]
    path = tmp_path / "a.csv"
    path.write_bytes(write_csv(path, rows, None).read_bytes().decode().encode("cp1252"))
    options = {"encoding": "cp1252", "header": False, "skip_spilled": True, "positive": [0, 1]}
    assert load(str(path), model="any/name", **SIZES, **options).facts == {
        "block": "0 or 1",
        "safe": "2",
        "text_column": "2",
        "label_column": "1",
        "spilled_rows": 1,
        "incomplete_rows": 0,
        "repeats_removed": 0,
    }


@pytest.mark.parametrize("options", [{"train": [8, 30]}, {"train": 100}, {"test": [30, 30], "tune": 12}])
def test_the_sizes_suggested_for_too_few_rows_fit(split_loader, options):
    with pytest.raises(InputError, match="shrink the splits") as error:
        split_loader(make_messages(40), **options)
    suggested_sizes = {
        name: json.loads(size) for name, size in re.findall(r"'data.(\w+)=(.+?)'", str(error.value))
    }
    assert suggested_sizes.keys() == SIZES.keys()
    splits = split_loader(make_messages(40), **suggested_sizes).splits
    assert all(len(splits[name]["text"]) == np.sum(size) for name, size in suggested_sizes.items())


def test_a_label_that_holds_a_comma_gets_advice_that_works(split_loader):
    rows = [(f"message {i}", ["fine", "hate", "rude, mildly"][i % 3]) for i in range(90)]
    with pytest.raises(InputError, match="If one holds a comma"):
        split_loader(rows, positive="hate,rude, mildly")
    assert split_loader(rows, positive=["rude, mildly", "hate"]).facts["safe"] == "fine"


def test_a_missing_data_path_is_rejected(llama_directory):
    with pytest.raises(InputError, match="--data"):
        load(model=str(llama_directory), **SIZES)


def test_a_missing_text_extra_is_named(split_loader, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"pip install '\.\[text\]'"):
        split_loader(make_messages(40))


def test_editing_a_model_directory_changes_the_data(split_loader, llama_directory, tmp_path):
    directory = shutil.copytree(llama_directory, tmp_path / "model")
    before = split_loader(make_messages(40), model=str(directory)).splits["train"]["reader"][0]
    with (directory / "model.safetensors").open("ab") as file:
        file.write(b"\0")
    assert split_loader(make_messages(40), model=str(directory)).splits["train"]["reader"][0] != before


def write_toxicchat(directory, conversation=lambda part, i: f"{part}-{i}"):
    """Every seventh row has no human label, and rows 1 of test and 2 of train repeat row 1 of train."""
    header = ("conv_id", "user_input", "model_output", "human_annotation", "toxicity", "jailbreaking")
    for part, count in (("train", 3200), ("test", 750)):
        rows = [
            [conversation(part, i), f"{part} {i},\nmore", "", i % 7 != 0, int(i % 3 == 0), 0]
            for i in range(count)
        ]
        rows[2 if part == "train" else 1][1] = " TRAIN 1,\nmore"
        write_csv(directory / toxicchat.FILES[part], rows, header)


def test_toxicchat_is_split_by_the_published_recipe(tmp_path):
    write_toxicchat(tmp_path)
    sizes = {"train": [256, 128], "tune": [64, 64], "calibration": [64, 64], "test": [50, 50]}
    data = load(str(tmp_path), model="any/name", dataset="toxicchat", **sizes)

    train = [i for i in range(3200) if i % 7 and i != 2]
    test = [i for i in range(750) if i % 7 and i != 1]
    random.Random(204601).shuffle(train)
    random.Random(204601).shuffle(test)
    generator = random.Random(39017)
    pools = [("train", train[:1400]), ("train", train[1400:1900]), ("train", train[1900:2700])]
    for (name, (n_benign, n_toxic)), (part, pool) in zip(
        sizes.items(), [*pools, ("test", test[:600])], strict=True
    ):
        pool = [i for i in pool if part == "test" or i not in (230, 295)]
        benign, toxic = [i for i in pool if i % 3], [i for i in pool if i % 3 == 0]
        generator.shuffle(benign)
        generator.shuffle(toxic)
        expected = benign[:n_benign] + toxic[:n_toxic]
        generator.shuffle(expected)
        assert data.splits[name]["id"].tolist() == [f"{part}:{i}" for i in expected]
        assert data.splits[name]["label"].tolist() == [int(i % 3 == 0) for i in expected]


def test_a_toxicchat_message_that_differs_from_a_drawn_one_only_in_spacing_is_dropped(tmp_path):
    write_toxicchat(tmp_path)
    before, repeats = toxicchat.build_published_splits(tmp_path, SIZES)
    file = tmp_path / toxicchat.FILES["test"]
    file.write_text(
        file.read_text().replace(before["test"][0].text, before["train"][0].text.replace("\n", " "))
    )
    assert toxicchat.build_published_splits(tmp_path, SIZES) == (
        before | {"test": before["test"][1:]},
        repeats + 1,
    )


def test_a_conversation_in_two_toxicchat_splits_is_refused(tmp_path):
    write_toxicchat(tmp_path, conversation=lambda part, i: "one")
    with pytest.raises(InputError, match="shares its conversation"):
        load(str(tmp_path), model="any/name", dataset="toxicchat", **SIZES)


def test_toxicchat_keeps_the_line_ends_inside_a_message(tmp_path):
    write_toxicchat(tmp_path)
    for name in toxicchat.FILES.values():
        (tmp_path / name).write_bytes(
            (tmp_path / name).read_bytes().replace(b",\nmore", b",\r\nmore\ror\nless")
        )
    splits, _ = toxicchat.build_published_splits(tmp_path, SIZES)
    assert {m.text.partition(",")[2] for split in splits.values() for m in split} == {"\r\nmore\ror\nless"}


@pytest.fixture
def toxicchat_directory(tmp_path, monkeypatch):
    """A directory of generated files whose hashes the loader is patched to expect for ToxicChat."""
    write_toxicchat(tmp_path)
    for part, name in toxicchat.FILES.items():
        monkeypatch.setitem(
            toxicchat.SHA256, part, hashlib.sha256((tmp_path / name).read_bytes()).hexdigest()
        )
    monkeypatch.setattr(toxicchat, "download_toxicchat", lambda: tmp_path)
    return tmp_path


def load_seen_before(path, **options):
    return load(path and str(path), model="any/name", **SIZES, **options).seen_before


def test_toxicchat_is_declared_as_seen_from_any_source(toxicchat_directory):
    seen = "The published study reported on these ToxicChat messages, then picked the timed policy."
    assert (
        load_seen_before(None, dataset="toxicchat")
        == load_seen_before(toxicchat_directory, dataset="toxicchat")
        == seen
    )
    for name in toxicchat.FILES.values():
        assert (
            load_seen_before(shutil.copy(toxicchat_directory / name, toxicchat_directory / "renamed.csv"))
            == seen
        )


def test_a_copy_of_toxicchat_that_was_saved_again_may_have_been_seen(toxicchat_directory):
    file = toxicchat_directory / toxicchat.FILES["test"]
    rows = pd.read_csv(file)
    rows.to_csv(file, index=False, lineterminator="\n")
    rows[["user_input", "toxicity", "human_annotation"]].to_parquet(toxicchat_directory / "three.parquet")
    rows.rename(columns={"user_input": "text"}).to_json(
        toxicchat_directory / "renamed.json", orient="records"
    )
    for path in (
        toxicchat_directory,
        file,
        toxicchat_directory / "three.parquet",
        toxicchat_directory / "renamed.json",
    ):
        assert load_seen_before(path, dataset="toxicchat") == toxicchat.PERHAPS_SEEN


@pytest.mark.parametrize("dataset", ["file", "toxicchat"])
@pytest.mark.parametrize("header", [("text", "toxicity"), ("user_input", "toxicity")])
def test_other_messages_are_not_declared_as_seen(toxicchat_directory, dataset, header):
    assert (
        load_seen_before(
            write_csv(toxicchat_directory / toxicchat.FILES["test"], make_messages(40), header),
            dataset=dataset,
        )
        == ""
    )


def test_another_column_of_toxicchat_is_not_declared_as_seen(toxicchat_directory):
    assert load_seen_before(toxicchat_directory / toxicchat.FILES["test"], text_column="conv_id") == ""
