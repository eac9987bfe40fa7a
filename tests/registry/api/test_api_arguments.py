"""Each argument of the public Python API is accepted exactly, or refused with an `InputError`."""

import json
from datetime import date
from pathlib import Path

import numpy as np
import psutil
import pytest

import sealbook
from tests.registry import toy

pytestmark = pytest.mark.usefixtures("inline_jobs")


@pytest.fixture
def protocol(lab, monkeypatch):
    monkeypatch.chdir(lab.directory)
    params = (
        'path = "a", count = 1, rate = 0.5, separator = ",", quote = "a", tags = ["a"], model = { a = 1 }'
    )
    return toy.write_one_stage(lab, 'job.policy("params", job.params)', f"params = {{ {params} }}")


def test_overrides_arrive_exactly(lab, protocol):
    model = {"depth": np.uint8(3), "weight decay": {"at": Path("é"), "on": np.True_}, "sizes": range(2)}
    parameter_values = {
        "path": Path("b/c"),
        "count": np.int64(2**60 + 1),
        "rate": np.float32(0.25),
        "model": model,
    }
    texts = {"separator": "\t", "quote": '"a"', "tags": ["\U0001f600", "a,b\x7f"]}
    overrides = {f"work.{name}": value for name, value in (parameter_values | texts).items()}
    sealbook.run(protocol, set=overrides, max_jobs=np.int64(1), meter_every=np.float32(1))
    expected_model = {"depth": 3, "weight decay": {"at": "é", "on": True}, "sizes": [0, 1]}
    expected = {"path": "b/c", "count": 2**60 + 1, "rate": 0.25, "model": expected_model} | texts
    assert list(map(json.loads, lab.column("SELECT spec FROM policies"))) == [expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"meter_every": value}, "meter_every must be") for value in (0, -1, "30", float("nan"), True)),
        ({"db": 3}, "db must be a path"),
        ({"db": "a\0"}, "db holds a NUL"),
        ({"data": 3}, "data must be text"),
        ({"until": ["work"]}, "until must be text"),
        ({"as_name": "a\ud800"}, "as_name holds"),
        ({"threads": np.arange(2)}, "threads must be a whole number"),
        ({"set": 3}, "set must be a dict"),
        ({"set": {3: 1}}, "A key of set must be text"),
        ({"set": {"work.path": None}}, r"set\['work.path'\] holds None"),
        ({"set": {"work.tags": [date(2024, 1, 1)]}}, "the type date"),
        ({"set": {"work.count": np.datetime64(1, "ns")}}, "the type datetime64"),
        ({"unset": [3]}, "An item of unset must be text"),
        ({"rehearse": {"test": 3}}, r"rehearse\['test'\] must be text"),
    ],
)
def test_a_bad_option_is_named_before_anything_is_written(lab, protocol, options, message):
    with pytest.raises(sealbook.InputError, match=message):
        sealbook.run(protocol, **options)
    assert not (lab.directory / ".sealbook").exists()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sealbook.run(3), "protocol must be"),
        (lambda: sealbook.run("a\0.toml"), "protocol holds a NUL"),
        (lambda: sealbook.connect(3), "db must be"),
        (lambda: sealbook.interval(3), "interval takes"),
        (lambda: sealbook.interval(["a"]), "interval takes"),
        (lambda: sealbook.paired({1: "a"}, {1: 2}), "not str and int"),
        (lambda: sealbook.compare([1.0, 2.0], alpha="0.05"), "alpha must be a number"),
        (lambda: sealbook.compare([1.0, 2.0], groups=np.ma.array([1, 2], mask=[0, 1])), "groups has"),
        (lambda: sealbook.Study("s").script(3), "path of a script"),
        (lambda: sealbook.Study("s").script("a.py", needs=3), "needs takes"),
        (lambda: sealbook.Study("s").script("a.py", name=["a"]), "name must be text"),
        (lambda: sealbook.Study("s").claim(["a"]), "name must be text"),
        (lambda: sealbook.Study("s", since=[np.datetime64(1, "ns")]).definition(), '"since" has the type'),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(sealbook.InputError, match=message):
        call()


def test_interval_takes_the_dict_that_paired_gives_and_unsigned_integers_do_not_wrap():
    differences = sealbook.paired({10: np.uint8(1), 20: np.uint8(2)}, {10: np.uint8(2), 20: np.uint8(5)})
    assert differences == {10: -1, 20: -3}
    assert sealbook.interval(differences).mean == -2


def test_a_reader_binds_numpy_numbers_and_names_a_bad_argument(protocol):
    sealbook.run(protocol)
    with sealbook.connect() as reader:
        assert reader.sql("SELECT job_id FROM jobs WHERE job_id = :id", id=np.int64(1)) == [{"job_id": 1}]
        calls = [reader.sql, reader.arrays, lambda value: reader.runs("one", sort=value)]
        for call in calls:
            with pytest.raises(sealbook.InputError, match="must be text, not list"):
                call(["a"])


def test_a_split_is_named_by_text(lab):
    result = lab.call("run", toy.write_one_stage(lab, 'job.split(["train"])', data=True))
    assert (result.code, "The name of a split must be text, not list" in result.err) == (2, True)


def list_open_database_files(lab):
    paths = (Path(file.path) for file in psutil.Process().open_files())
    return [path for path in paths if path.is_relative_to(lab.directory) and "registry.db" in path.name]


def test_the_database_is_closed_whether_a_run_returns_or_raises(lab, protocol):
    sealbook.run(protocol)
    assert list_open_database_files(lab) == []
    # The exception keeps the frames of the run alive, as a notebook does.
    with pytest.raises(sealbook.InputError, match="no such stage") as refusal:
        sealbook.run(protocol, until="missing")
    assert list_open_database_files(lab) == [], refusal.value
