"""A script gets the values that its job records, or the job is refused."""

import argparse
import json

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from registry import InputError
from registry.model import script
from registry.model.hydra_overrides import imports_hydra
from registry.source.argparse_guard import patch_argparse_value_validation
from tests.registry import projects
from tests.registry.source.test_scripts import write_script_study

BOOLEAN_SCRIPT = """
import argparse, json, sealbook

parser = argparse.ArgumentParser()
parser.add_argument("--augment", type=bool, default=False)
sealbook.current_job().log({"value": parser.parse_args().augment})
"""
HYDRA_SCRIPT = """
import hydra, sealbook

@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config):
    sealbook.current_job().log({"value": config.optimizer.lr * (config.optimizer.tag == "1.10")})

main()
"""


class ParseFlag(argparse.Action):
    def __call__(self, parser, namespace, text, option_string=None):
        setattr(namespace, self.dest, text == "true")


def parse_option(value, **declaration):
    arguments = script.build_script_arguments(None, {} if value is None else {"option": value})
    parser = argparse.ArgumentParser()
    parser.add_argument("--option", **declaration)
    with patch_argparse_value_validation(arguments):
        return parser.parse_args(arguments).option


def parse_hydra_override(value):
    (argument,) = script.build_script_arguments(["+a.b={value}"], {"value": value}, uses_hydra=True)
    return OverridesParser.create().parse_override(argument).value()


def test_false_for_type_bool_fails_the_job_until_the_script_is_fixed(lab, inline_jobs):
    result = write_script_study(lab, BOOLEAN_SCRIPT, "grid.augment = [false, true]").call("run", "p.toml")
    assert (result.code, "--augment has type=bool" in result.err, projects.list_logged_values(lab)) == (
        2,
        True,
        [1],
    )
    lab.edit("train.py", "type=bool", "type=json.loads")
    lab.ok("run", "p")
    assert projects.list_logged_values(lab) == [0, 1]


@pytest.mark.parametrize(
    ("value", "declaration", "cause"),
    [
        (False, {"type": bool}, "type=bool"),
        (0, {"type": bool}, "type=bool"),
        ("False", {"type": bool, "nargs": "?"}, "type=bool"),
        (False, {"default": True}, "bool default and no type"),
        ([64, 64], {"type": list}, "type=list"),
        ([64, 32], {"nargs": "+"}, "takes a list as one string"),
    ],
)
def test_a_value_that_argparse_would_misread_is_refused(value, declaration, cause):
    with pytest.raises(InputError, match=f"--option has .*{cause}"):
        parse_option(value, **declaration)


@pytest.mark.parametrize(
    ("value", "declaration", "expected"),
    [
        (True, {"type": bool}, True),
        ("", {"type": bool}, False),
        (None, {"type": bool, "default": "false"}, True),
        (False, {"type": json.loads, "default": True}, False),
        (False, {"default": "true"}, "false"),
        (False, {"default": True, "choices": ["true", "false"]}, "false"),
        (False, {"default": True, "action": ParseFlag}, False),
        (0, {"default": False}, "0"),
        ("[INST]", {"nargs": "+"}, ["[INST]"]),
        ("ab", {"type": list}, ["a", "b"]),
    ],
)
def test_other_declarations_parse_as_they_do_outside_a_job(value, declaration, expected):
    assert parse_option(value, **declaration) == expected


def test_the_guard_ends_with_the_script():
    original = argparse.ArgumentParser._get_value
    with pytest.raises(InputError):
        parse_option(False, type=bool)
    assert argparse.ArgumentParser._get_value is original


@pytest.mark.slow
def test_a_table_and_its_keys_reach_a_hydra_script(lab):
    lab.write("config.yaml", "optimizer: {lr: 9, tag: none}")
    table = 'params.optimizer = { lr = 0.5, tag = "1.10" }\n'
    keys = table + 'args = ["optimizer={optimizer}"]\n[[stage]]\nname = "dotted"\nrun = "train.py"\n'
    keys += table + 'args = ["optimizer.lr={optimizer.lr}", "optimizer.tag={optimizer.tag}"]'
    write_script_study(lab, HYDRA_SCRIPT, keys).ok("run", "p.toml")
    assert projects.list_logged_values(lab) == [0.5, 0.5]


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text("a1 ,'\"\\\né[=", max_size=5),
)
KEYS = st.sampled_from(["lr", "_target_", "weight-decay", "a.b", "e5"])


@given(st.recursive(SCALARS, lambda items: st.lists(items) | st.dictionaries(KEYS, items), max_leaves=5))
def test_hydra_reads_nested_values_exactly(value):
    assert repr(parse_hydra_override([value])) == repr([value])


@pytest.mark.parametrize(
    "text", ["1.10", "2024_01", "1e3", "a,b", "f(x)", " a", "it's", "C:\\", "", "é", "a/b"]
)
def test_hydra_reads_text_as_text(text):
    assert parse_hydra_override(text) == text


@pytest.mark.parametrize(
    ("text", "expected"), [("null", None), ("-inf", float("-inf")), ("[1,2]", [1, 2]), ("${a}", "${a}")]
)
def test_text_in_hydra_syntax_is_passed_unchanged(text, expected):
    assert parse_hydra_override(text) == expected


def test_a_key_that_hydra_would_change_is_refused():
    with pytest.raises(InputError, match='"value" has the key "0"'):
        parse_hydra_override({"0": 1})


def test_only_an_override_of_a_hydra_script_is_written_in_its_grammar():
    params = {"model": {"name": "1"}}
    assert script.build_script_arguments(["model={model}"], params) == ['model={"name":"1"}']
    template = ["--model={model}", "{model}", "dir=out/{model.name}", "-m", "name={model.name}"]
    expected = ['--model={"name":"1"}', '{"name":"1"}', "dir=out/1", "-m", "name=1"]
    assert script.build_script_arguments(template, params, uses_hydra=True) == expected
    assert imports_hydra([b"", b"x = 1\nfrom nemo.core.config import hydra_runner"])
    assert not imports_hydra([b"import json  # not hydra\nimport dehydrate\nname = 'import hydra'"])


def test_a_placeholder_prefers_a_parameter_that_is_named_with_dots():
    params = {"a": {"b": 1, "c": {"d": [2, 3]}}, "a.b": 4}
    assert script.build_script_arguments(["{a.b}", "{a.c.d}"], params) == ["4", "2", "3"]


def test_a_key_that_one_grid_point_lacks_is_refused_before_any_job_runs(lab):
    keys = 'grid.model = [{ lr = 1 }, { rate = 2 }]\nargs = ["{model.lr}"]'
    result = write_script_study(lab, "", keys).call("run", "p.toml")
    assert (result.code, '{"rate":2}, which is not a table with "lr"' in result.err) == (2, True)
    assert not (lab.directory / ".sealbook").exists()
