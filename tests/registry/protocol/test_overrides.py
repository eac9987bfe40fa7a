import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry import InputError
from registry.protocol import overrides
from tests.registry import projects


def apply_assignments(section, values, *assignments):
    document = {"stage": [{"name": "s", section: values}]}
    overrides.apply_overrides(document, overrides.parse_overrides(assignments))
    return document["stage"][0][section]


@pytest.mark.parametrize(
    ("old", "raw_value", "expected"),
    [
        ([0.1], "1e-3,3.e-4", [0.001, 0.0003]),
        ([0.1], "[1., +.5, -2.E1, 1]", [1.0, 0.5, -20.0, 1]),
        ([1], "01,02", [1, 2]),
        ([0.1], "0.2,auto,10%", [0.2, "auto", "10%"]),
        ([0.1], '"3.e-4",1', ["3.e-4", 1]),
        ([0.1, "auto"], "3.e-4,007", [0.0003, "007"]),
        (["a"], "3.e-4,007", ["3.e-4", "007"]),
        (0.1, "3.e-4", 0.0003),
        (None, "3.e-4", 0.0003),
        (None, "007", "007"),
        ("a", "3.e-4", "3.e-4"),
    ],
)
def test_a_number_is_parsed_in_any_notation(old, raw_value, expected):
    assert repr(apply_assignments("params", {"p": old}, f"s.p={raw_value}")["p"]) == repr(expected)


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1),
    st.sampled_from(["#.0e", "+.17g", "#.0f", "E"]),
)
def test_any_floats_that_python_writes_are_read_back(numbers, format_spec):
    texts = [format(number, format_spec) for number in numbers]
    assert apply_assignments("grid", {"lr": [0.1]}, f"s.lr={','.join(texts)}")["lr"] == list(
        map(float, texts)
    )


@pytest.mark.parametrize("raw_value", ["1e-3,3e", "1,2,", "1e-3 3e-4", "0.1;0.2", "1..2", "[[1.,2],[3,4]]"])
def test_a_mistyped_number_in_a_grid_of_numbers_is_refused(raw_value):
    with pytest.raises(InputError, match="same kind"):
        apply_assignments("grid", {"lr": [0.1]}, f"s.lr={raw_value}")


@pytest.mark.parametrize(
    ("old", "raw_value", "expected"),
    [
        (None, "12:30", "12:30"),
        (None, "2024-03-31", "2024-03-31"),
        (["09:00"], "12:30", ["12:30"]),
        (["09:00"], "[12:30,04:00:00]", ["12:30", "04:00:00"]),
    ],
)
def test_a_time_is_text_under_any_version_of_toml(old, raw_value, expected):
    assert apply_assignments("params", {"p": old}, f"s.p={raw_value}")["p"] == expected


def test_a_dotted_name_selects_a_nested_key_unless_it_is_declared_with_dots():
    params = {"model": {"lr": 0.1, "head": {"sizes": [1]}, "a.b": 1}, "model.x": 1}
    assignments = ["s.model.lr=1", "s.model.head.sizes=2,3", "s.model.a.b=2", "s.model.x=2"]
    expected = {"model": {"lr": 1.0, "head": {"sizes": [2, 3]}, "a.b": 2}, "model.x": 2}
    assert repr(apply_assignments("params", params, *assignments)) == repr(expected)


def test_a_key_is_set_in_each_table_of_a_grid_and_in_the_loaders_arguments():
    grid = {"model": [{"width": 1, "lr": 0.1}, {"width": 2}]}
    assert apply_assignments("grid", grid, "s.model.lr=0.5") == {
        "model": [{"width": 1, "lr": 0.5}, {"width": 2, "lr": 0.5}]
    }
    document = {"data": {"args": {"cut": {"test": 0.1}}}}
    overrides.apply_overrides(document, {"data.cut.test": "0.2"})
    assert document["data"]["args"] == {"cut": {"test": 0.2}}


def test_nested_overrides_are_remembered_replaced_and_unset(lab, inline_jobs):
    projects.write_project(
        lab, 'job.params["model"].get("decay")', train_keys="params.model = { lr = 0.1, depth = 2 }"
    )

    def run_and_get_model(*options):
        lab.ok("run", "p.toml", "--until", "train", *options)
        (params,) = lab.column("SELECT params FROM jobs WHERE study = 'p' AND stage = 'train'")
        return json.loads(params)["model"]

    assert run_and_get_model("--set", "train.model.lr=0.5") == run_and_get_model() == {"lr": 0.5, "depth": 2}
    assert run_and_get_model("--set", "train.model.decay=1") == {"lr": 0.5, "depth": 2, "decay": 1}
    assert run_and_get_model("--unset", "train.model.decay") == {"lr": 0.5, "depth": 2}
    assert run_and_get_model("--set", "train.model={lr=0.3}") == run_and_get_model() == {"lr": 0.3}
    assert run_and_get_model("--set", "train.model.lr=0.7") == run_and_get_model() == {"lr": 0.7}
    assert run_and_get_model("--unset", "train.model") == {"lr": 0.1, "depth": 2}
    assert 'Did you mean "model.depth"' in lab.call("plan", "p", "--set", "train.model.dept=3").err
