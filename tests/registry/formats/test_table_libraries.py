"""Loaders' tables, with the real pandas, Polars and `datasets`."""

import os
from datetime import UTC, datetime
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from registry import InputError
from registry.formats.arrays import encode_arrays
from registry.formats.tables import extract_columns
from registry.splits.class_labels import require_consistent_class_labels
from tests.registry import projects

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
with mock.patch.dict(os.environ, OFFLINE):  # they are read on import
    import datasets

TIMES = [datetime(2024, 3, 31, 14, 5), None, datetime(1969, 1, 1)]
VALUES = {
    "id": [1, 2, 3],
    "count": [1, None, 3],
    "size": [0.5, None, 2.0],
    "flag": [True, False, True],
    "maybe": [True, None, False],
    "text": ["né", None, ""],
    "kind": ["b", None, "a"],
    "at": TIMES,
    "zoned": [time and time.replace(tzinfo=UTC) for time in TIMES],
    "x": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]],
}
EXPECTED = {
    "id": np.array([1, 2, 3]),
    "count": np.array([1, np.nan, 3]),
    "size": np.array([0.5, np.nan, 2], "float32"),
    "flag": np.array([True, False, True]),
    "maybe": np.array([1, np.nan, 0]),
    "text": np.array(VALUES["text"], object),
    "kind": np.array(VALUES["kind"], object),
    "at": np.array(TIMES, "datetime64[us]"),
    "zoned": np.array(TIMES, "datetime64[us]"),
    "x": np.array(VALUES["x"], "float32"),
}


def encode_table(table):
    return encode_arrays(extract_columns("Split", table))


def build_pandas_frame():
    dtypes = {
        "count": "Int8",
        "size": "Float32",
        "maybe": "boolean",
        "kind": "category",
        "at": "datetime64[ns]",
    }
    frame = pd.DataFrame(VALUES, index=[9, 4, 7]).astype(dtypes)
    return frame.assign(x=list(EXPECTED["x"]), zoned=frame["zoned"].dt.tz_convert("Asia/Tokyo"))


def build_polars_frame():
    dtypes = {"count": pl.Int8, "size": pl.Float32, "kind": pl.Categorical, "x": pl.Array(pl.Float32, 2)}
    return pl.DataFrame(VALUES, schema_overrides=dtypes)


TABLE_FACTORIES = {
    "pandas": build_pandas_frame,
    "pandas with objects": lambda: build_pandas_frame().astype(
        dict.fromkeys(["text", "kind", "maybe", "at"], object)
    ),
    "pandas on Arrow": lambda: build_polars_frame().to_pandas(use_pyarrow_extension_array=True),
    "Polars": build_polars_frame,
    "Polars with lists": lambda: build_polars_frame().cast(
        {"x": pl.List(pl.Float32), "kind": pl.Enum(["a", "b"])}
    ),
    "Arrow from pandas": lambda: pa.Table.from_pandas(build_pandas_frame()),
    "Arrow from Polars": lambda: pa.table(build_polars_frame()),
    "record batch": lambda: pa.RecordBatch.from_pandas(build_pandas_frame()),
    "Dataset": lambda: datasets.Dataset.from_pandas(build_pandas_frame().astype({"kind": "string"})),
    "Dataset in another order": lambda: (
        datasets.Dataset.from_polars(build_polars_frame().cast({"kind": pl.String})[[2, 0, 0, 1]])
        .select([1, 3, 0])
        .with_format("numpy")
    ),
}


@pytest.mark.parametrize("table_type", TABLE_FACTORIES)
def test_the_same_data_is_encoded_identically_from_every_table_type(table_type):
    assert encode_table(TABLE_FACTORIES[table_type]()) == encode_arrays(EXPECTED)


def test_a_data_frame_that_release_1_accepted_has_the_same_encoding():
    frame = build_pandas_frame()[["id", "count", "size", "flag"]].assign(
        text=["a", "b", "c"],
        level=pd.Categorical([3, None, 1]),
        large=pd.array([2**60, None, 1], "Int64"),
        sparse=pd.arrays.SparseArray([0, 0, 1]),
    )
    assert encode_table(frame) == encode_arrays({name: np.asarray(column) for name, column in frame.items()})


def test_a_data_frame_may_have_numbered_but_not_duplicate_columns():
    assert encode_table(pd.DataFrame(np.eye(2))) == encode_arrays({"0": [1.0, 0.0], "1": [0.0, 1.0]})
    with pytest.raises(InputError, match='two columns named "a"'):
        encode_table(pd.DataFrame(np.eye(2), columns=["a", "a"]))


def test_a_dataset_gives_its_images_its_class_numbers_and_only_the_columns_that_it_shows():
    images = np.arange(8, dtype="uint8").reshape(2, 2, 2)
    features = {"x": datasets.Array2D((2, 2), "uint8"), "y": datasets.ClassLabel(names=["no", "yes"])}
    dataset = datasets.Dataset.from_dict({"x": images, "y": ["yes", "no"]}, datasets.Features(features))
    assert (
        encode_table(dataset)
        == encode_table(pd.DataFrame({"x": list(images), "y": [1, 0]}))
        == encode_arrays({"x": images, "y": [1, 0]})
    )
    assert encode_table(dataset.with_format("numpy", columns=["y"])) == encode_arrays({"y": [1, 0]})


@pytest.mark.parametrize(
    ("create_table", "cause"),
    [
        (lambda: pd.DataFrame({"odd": pd.period_range("2024-01", periods=2, freq="M")}), '"odd".*period'),
        (lambda: pd.DataFrame({"odd": pd.cut([1, 2], 2)}), '"odd".*interval'),
        (lambda: pd.DataFrame({"odd": ["a", 1]}), '"odd".*int and str'),
        (lambda: pd.DataFrame({"odd": pd.array([2**60 + 1, None], "Int64")}), '"odd".*rounded'),
        (lambda: pd.DataFrame({"odd": pd.Categorical([2**60 + 1, None])}), '"odd".*rounded'),
        (lambda: {"odd": pd.DataFrame({"id": [2**60 + 1], "size": [0.5]})}, '"odd".*rounded'),
        (lambda: {"odd": pl.Series([{"id": 2**60 + 1, "size": 0.5}])}, '"odd".*rounded'),
        (lambda: {"odd": pl.DataFrame({"at": TIMES, "size": [0.5] * 3})}, '"odd".*mixes'),
        (lambda: {"odd": pd.DataFrame({"flag": [True], "size": [0.5]})}, '"odd".*dtype is object'),
        (lambda: {"odd": [pd.Timestamp(1)]}, '"odd".*nanoseconds'),
        (lambda: {"odd": pl.Series([1], dtype=pl.Int128)}, '"odd".*Int128'),
        (lambda: pd.DataFrame({("a", "b"): [1]}), "name of a column must be text, not tuple"),
        (lambda: pl.DataFrame({"odd": pl.Series([1], dtype=pl.Int128)}), '"odd".*Int128'),
        (lambda: pl.DataFrame({"odd": [object()]}), '"odd".*cannot be stored'),
        (lambda: build_polars_frame().lazy(), "LazyFrame"),
        (lambda: datasets.Dataset.from_dict({"odd": [[1], [1, 2]]}), '"odd".*another length'),
        (lambda: datasets.Dataset.from_dict({"a": [1]}).with_transform(dict), "Apply it with map"),
        (lambda: datasets.Dataset.from_dict({"a": [1]}).to_iterable_dataset(), "IterableDataset"),
    ],
)
def test_an_unsupported_table_is_refused_with_its_cause(create_table, cause):
    with pytest.raises(InputError, match=cause):
        encode_table(create_table())


def test_a_loader_may_return_a_dataset_dict(lab, inline_jobs):
    lab.env |= OFFLINE
    projects.write_project(lab, 'value = len(job.split("train")["text"])')
    loader = """
        from datasets import Dataset

        def load():
            return Dataset.from_dict({"text": [*"abcdefghi", None]}).train_test_split(3, seed=0)
        """
    lab.write("data.py", loader)
    lab.ok("run", "p.toml", "--open")
    assert (projects.list_logged_values(lab), projects.get_audited_standing(lab)[0]) == ([7], "confirmatory")


def build_labelled_dataset(names, *, is_list=False):
    label = datasets.ClassLabel(names=names)
    features = datasets.Features(label=datasets.List(label) if is_list else label, x=datasets.Value("int64"))
    return datasets.Dataset.from_dict({"label": [[0] if is_list else 0], "x": [1]}, features)


@pytest.mark.parametrize("is_list", [False, True])
@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("names", [["cat", "dog"], ["cat", "bird", "dog"], ["bird", "dog"]])
def test_splits_whose_class_indices_differ_are_refused(names, as_dict, is_list):
    train, test = (
        build_labelled_dataset(class_names, is_list=is_list)
        for class_names in (["bird", "cat", "dog"], names)
    )
    with pytest.raises(InputError, match=r'column "label".*"train" and "test"') as refusal:
        require_consistent_class_labels(
            {"train": train, "test": {"label": test["label"]} if as_dict else test}
        )
    assert "dog" not in str(refusal.value)


def test_splits_whose_class_indices_agree_or_are_unused_are_accepted():
    other = build_labelled_dataset(["dog"])
    require_consistent_class_labels(
        {
            "train": build_labelled_dataset(["bird", "cat", "dog"]),
            "without the last class": build_labelled_dataset(["bird", "cat"]),
            "cast": other.cast_column("label", datasets.Value("int64")),
            "hidden": other.with_format("numpy", columns=["x"]),
            "arrays": {"label": np.zeros(1), "x": other["x"], "table": pd.DataFrame({"features": [1]})},
            "frame": pd.DataFrame({"label": [0], "features": [1], "with_format": [1]}),
        }
    )


def test_a_run_refuses_splits_that_were_class_encoded_separately(lab, inline_jobs):
    lab.env |= OFFLINE
    loader = """
        from datasets import ClassLabel, Dataset, Features

        def load():
            return {
                split: Dataset.from_dict({"label": ["dog"]}, Features(label=ClassLabel(names=names)))
                for split, names in {"train": ["cat", "dog"], "test": ["dog"]}.items()
            }
        """
    projects.write_project(lab).write("data.py", loader)
    result = lab.call("run", "p.toml")
    assert (result.code, 'ClassLabel column "label"' in result.err) == (2, True)


def test_categories_arrive_as_values_whatever_their_codes():
    values, expected = ["dog", None, "cat"], encode_arrays({"kind": np.array(["dog", None, "cat"], object)})
    for categories in (["bird", "cat", "dog"], ["dog", "cat"]):
        frame = pd.DataFrame({"kind": pd.Categorical(values, categories)})
        table = pa.table(frame)
        enum = pl.DataFrame({"kind": pl.Series(values, dtype=pl.Enum(categories))})
        assert set(map(encode_table, [frame, table, {"kind": table["kind"]}, enum])) == {expected}


def test_a_table_of_numbers_and_booleans_is_one_float_column():
    table = pl.DataFrame({"flag": [True, None], "count": [2**60, None], "size": [0.5, 1.0]})
    assert encode_table({"x": table}) == encode_arrays(
        {"x": np.array([[1, 2**60, 0.5], [np.nan, np.nan, 1]])}
    )
