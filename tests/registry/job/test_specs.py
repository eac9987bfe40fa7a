"""A policy's keys are stored as text, and can be looked up by that text or by the original key."""

import copy
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from registry.formats.hashing import to_canonical_json
from registry.job.specs import parse_spec
from tests.registry import projects

# JSON sorts keys, so those of one dict are all numbers or all text.
NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.booleans()
SPECS = st.recursive(
    st.integers(),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        *(st.dictionaries(keys, inner, max_size=3) for keys in (NUMBERS, st.text("a1"), st.none())),
    ),
    max_leaves=10,
)


def assert_keys_resolve(original, parsed):
    if isinstance(original, dict):
        for key, inner in original.items():
            (text,) = json.loads(to_canonical_json({key: 0}))
            assert key in parsed and parsed[key] is parsed.get(key) is parsed[text]
            assert_keys_resolve(inner, parsed[key])
    elif isinstance(original, list):
        for pair in zip(original, parsed, strict=True):
            assert_keys_resolve(*pair)
    else:
        assert parsed == original


@seed(1)
@given(SPECS)
def test_every_key_resolves_at_any_depth_and_the_spec_equals_plain_json(spec):
    parsed, plain = parse_spec(to_canonical_json(spec)), json.loads(to_canonical_json(spec))
    for equal_spec in (parsed, copy.deepcopy(parsed), pickle.loads(pickle.dumps(parsed))):
        assert_keys_resolve(spec, equal_spec)
    assert (parsed, repr(parsed), to_canonical_json(parsed)) == (plain, repr(plain), to_canonical_json(plain))


def test_a_numeric_key_lookup_matches_the_original_dict():
    original = {0: "a", 1: "b", 2.5: "c", 3.0: "d"}
    parsed = parse_spec(to_canonical_json(original)).copy()
    for key in (np.int64(1), np.float32(2.5), np.True_, 1.0, False, 3, 2, 1.5, None, (1,), np.nan, 10**400):
        assert (parsed.get(key), key in parsed) == (original.get(key), key in original)
    with pytest.raises(KeyError, match="7"):
        parsed[7]
    del parsed[3]
    assert (parsed.setdefault(0, "z"), parsed.pop(1), parsed.pop(1, None), list(parsed)) == (
        "a",
        "b",
        None,
        ["0", "2.5"],
    )


def test_a_program_that_converts_the_keys_itself_still_works():
    parsed = parse_spec('{"0":"a","1":"b"}')
    for key in list(parsed):
        parsed[int(key)] = parsed[key]
        del parsed[key]
    assert parsed == {0: "a", 1: "b"}
    assert type(parse_spec('{"a":{"1":2}}')) is dict


def test_each_way_of_reading_a_policy_finds_its_integer_keys(lab, inline_jobs):
    evaluate = """
        run = job.input("train")
        specs = run.policy("p"), run.policies["p"], run.rows("policies")[0]["spec"]
        value = sum(spec["cuts"].get(10, 0) for spec in specs)
        """
    projects.write_project(lab, 'job.policy("p", {"cuts": {2: 1, 10: 5}})', evaluate).ok(
        "run", "p.toml", "--open"
    )
    assert lab.column("SELECT estimate FROM results") == [15]
    assert lab.column("SELECT spec FROM policies") == ['{"cuts":{"2":1,"10":5}}']


def test_a_name_is_among_the_policies_even_if_several_arms_have_it(lab, inline_jobs):
    train = 'for arm in "ab": job.policy("p", {}, arm=arm)'
    evaluate = 'value = sum(name in job.input("train").policies for name in ("p", "q"))'
    projects.write_project(lab, train, evaluate).ok("run", "p.toml", "--open")
    assert lab.column("SELECT estimate FROM results") == [1]
