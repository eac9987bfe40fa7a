from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry import InputError
from registry.formats.hashing import hash_json
from registry.protocol import overrides, toml_files
from registry.protocol.validation import validate_protocol
from tests.lab import Lab
from tests.registry import toy


@pytest.fixture
def lab(lab, inline_jobs):
    return toy.write_study(lab)


def load_protocol(path):
    return validate_protocol(toml_files.read_protocol(path), path.name)


def hash_protocol(path):
    return hash_json(load_protocol(path).to_canonical_dict())


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: "# A title\n\n\n" + text.replace("\n", "  # remark\n").replace(" = ", "\t=\t"),
        lambda text: text.replace('"', "'").rstrip(),
        lambda text: text.replace('["train", "choose"]', '["choose", "train",]').replace("180", "180.0"),
        lambda text: text.replace(
            'arm = ["narrow", "wide"], seed = [1, 2]', 'seed = [1, 2], arm = ["narrow", "wide"]'
        ),
        lambda text: text.replace('"train.py', '"./train.py').replace('"data.py:load"', "'.\\data.py:load'"),
        lambda text: text + '[[table]]\ntitle = "A table"\nsql = "SELECT 1"\n',
    ],
    ids=["CRLF", "BOM", "comments", "quotes", "lists", "key order", "paths", "presentation"],
)
def test_how_and_where_a_protocol_is_saved_does_not_change_the_study(lab, reformat):
    lab.ok("run", "toy.toml", "--open")
    other_lab = toy.write_study(Lab(lab.directory / "my studies" / "50% [done]"))
    (other_lab.directory / "Toy.TOML").write_bytes(reformat(toy.PROTOCOL).encode())
    assert "Jobs: 0 run" in lab.ok("run", other_lab.directory / "Toy.TOML")
    assert lab.column("SELECT version FROM studies") == [1]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('needs = ["train"]', 'neds = ["train"]', ['stage "choose"', '"neds"', 'Did you mean "needs"']),
        ("held_out", "Held-Out", ['"data.Held-Out"', 'Did you mean "held_out"']),
        ("[[stage]]", "[[stages]]", ['"stages"', 'Did you mean "stage"']),
        ('needs = ["evaluate"]', 'needs = ["evalute"]', ['"evalute"', 'Did you mean "evaluate"']),
        ('needs = ["evaluate"]', 'needs = "evaluate"', ['"needs" must be a list']),
        ('needs = ["train"]', 'needs = ["summary"]', ["form a cycle"]),
        ('opens = ["test"]', 'opens = ["tset"]', ['"tset"', 'Did you mean "test"']),
        ('"test"', '"tests"', ["the loader did not return", 'Did you mean "test"']),
        ("train.py:train", "trian.py:train", ["no file", 'Did you mean "train.py"']),
        ("train.py:train", "train.py:trian", ['no function "trian"', 'Did you mean "train"']),
        ("data.py:load", "data.py", ['write "file.py:function"']),
        ("train.py:train", "nowhere.train:train", ['no module "nowhere.train"']),
        ("timeout = 180", 'timeout = "3 min"', ["timeout: should be a valid number"]),
        ("timeout = 180", "timeout = 0", ["timeout: should be greater than 0"]),
        ("seed = [1, 2]", "seed = [1, 1]", ['"seed" lists a value twice']),
        ("seed = [1, 2]", "seed = []", ['"seed" has no values']),
        ("seed = [1, 2]", "seed = 1", ['"grid.seed" must be a list']),
        ("epochs = 3", "epochs = 2026-01-01", ['"epochs"', "in quotes"]),
        ('name = "choose"', 'name = "train"', ['two stages are named "train"']),
        ('name = "toy"', 'name = "toy@2"', ["not a usable name"]),
        ('name = "toy"', "name = \u201ctoy\u201d", ["line 2", "straight quotes"]),
        ('name = "toy"', "name = toy", ["line 2", "straight quotes"]),
        ('name = "toy"', 'name = "C:\\data"', ["line 2", "forward slashes"]),
        ('name = "toy"', '```toml\nname = "toy"', ["Line 2 is a Markdown code fence"]),
        ('name = "toy"', 'name = ""', ['"name" is empty']),
        ('name = "toy"', f'name = "{"x" * 201}"', ["201 characters, over the limit of 200"]),
        ('held_out = ["test"]', 'held_out = [""]', ['"data.held_out" lists an empty string']),
        ('held_out = ["test"]', 'held_out = ["test"]\nprimary = ["gain"]', ["belongs at the top"]),
        ("[data]", "[data]\nargs = { drwa = 1 }", ['no argument "drwa"', 'Did you mean "draw"']),
        ("[data]", '[data]\nidentity = ["image"]', ['identity column "image"']),
        ('name = "choose"', 'name = "choose"\ngrid = { seed = [3] }', ['needs the job "train seed=3"']),
        (
            "seed = [1, 2]",
            f"seed = {list(range(999))}, a = {list(range(999))}, b = {list(range(999))}",
            ["limit of 100,000"],
        ),
        ("seed = [1, 2] }", f"seed = {list(range(9999))}, a = ['{'x' * 9999}'] }}", ["parameters together"]),
        (
            "[data]",
            "".join(f"[[stage]]\nname = 's{i}'\nrun = 'a:b'\n" for i in range(9999)) + "[data]",
            ["200"],
        ),
        ("Does the wide", "?" * 10_001, ["question", "limit of 10,000"]),
        ("[data]", "#" * 1_000_000 + "\n[data]", ["limit of 1,000,000"]),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_a_bad_protocol_is_explained_and_nothing_is_written(lab, old, new, expected):
    lab.edit("toy.toml", old, new)
    result = lab.call("run", "toy.toml")
    assert result.code == 2, result.text
    assert [fragment for fragment in expected if fragment not in result.err] == [], result.err
    assert not (lab.directory / ".sealbook").exists()


def test_a_file_that_is_not_utf8_is_named_as_such(lab):
    (lab.directory / "toy.toml").write_text(toy.PROTOCOL, encoding="utf-16")
    assert "Save it as UTF-8" in lab.call("plan", "toy.toml").err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["toi"], "no built-in study"),
        (["missing.toml"], "Cannot read the protocol"),
        (["toy", "--set", "train.epoch=1"], 'Did you mean "epochs"'),
        (["toy", "--set", "trian.epochs=1"], 'Did you mean "train"'),
        (["toy", "--set", "epochs=1"], "STAGE.PARAM=VALUE"),
        (["toy", "--set", "train.epochs=many"], "same kind as 3"),
        (["toy", "--unset", "train.epochs"], "no such override"),
        (["toy", "--until", "chose"], 'Did you mean "choose"'),
        (["toy", "--rehearse", "test=test"], "no development split"),
        (["toy", "--rehearse", "test=validation", "--open"], "cannot go with --open"),
        (["toy", "--data", "nowhere"], "no such file or directory"),
        (["toy", "--data", "s3://key:secret@bucket/data"], "holds a password"),
        (["toy", "--data", "."], "takes no such argument"),
        (["toy", "--budget", "cloud"], 'no budget "cloud"'),
        (["toy", "--device", "cuda:99"], "this host has cpu"),
        (["toy", "--as", "two words"], "not a usable name"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_options_are_explained_and_nothing_is_written(lab, arguments, expected):
    result = lab.call("run", *arguments)
    assert (result.code, expected in result.err) == (2, True), result.text
    assert not (lab.directory / ".sealbook").exists()


def test_a_variant_merges_over_the_protocol_that_it_extends(lab):
    variant = """
        extends = "../toy.toml"
        without = ["summary"]
        data.args.draw = 2
        stage = [
            { name = "train", grid.seed = [7], params.rate = 0.1 },
            { name = "more", run = "more.py:more" },
        ]
        """
    protocol = load_protocol(lab.write("variants/short.toml", variant))
    train = protocol.stages["train"]
    assert (protocol.name, list(protocol.stages)) == ("short", ["train", "choose", "evaluate", "more"])
    assert (train.grid, train.params) == (
        {"arm": ["narrow", "wide"], "seed": [7]},
        {"epochs": 3, "rate": 0.1},
    )
    assert (protocol.data.held_out, protocol.data.args) == (["test"], {"draw": 2})
    assert train.run == f"{lab.directory}/train.py:train"
    assert protocol.stages["more"].run == f"{lab.directory}/variants/more.py:more"


def test_a_variant_leaves_out_what_needs_a_stage_that_it_leaves_out(lab):
    variant = 'extends = "toy.toml"\nwithout = ["evaluate"]\n'
    assert list(load_protocol(lab.write("short.toml", variant)).stages) == ["train", "choose"]
    with pytest.raises(InputError, match='needs "evaluate", which is not a stage'):
        load_protocol(lab.write("short.toml", variant + 'stage = [{ name = "summary", timeout = 9 }]'))


def test_a_protocol_cannot_extend_itself(lab):
    lab.write("a.toml", 'extends = "b.toml"')
    with pytest.raises(InputError, match="extends itself"):
        load_protocol(lab.write("b.toml", 'extends = "a.toml"'))


def test_the_hash_of_a_protocol_never_changes(lab):
    text = (
        'name = "a"\n[[stage]]\nname = "s"\nrun = "sub/s.py:f"\ntimed = false\nparams = { b = 1.0, a = "é" }'
    )
    canonical = '{"name":"a","stage":[{"name":"s","params":{"a":"é","b":1.0},"run":"s.py:f"}]}'
    assert hash_protocol(lab.write("a.toml", text)) == sha256(canonical.encode()).hexdigest()


@pytest.mark.parametrize(
    ("old", "raw_value", "expected"),
    [
        ([1], "1,2, 3", [1, 2, 3]),
        ([1], "7", [7]),
        (["a"], "[plain,residual]", ["plain", "residual"]),
        (["a"], '["a,b"]', ["a,b"]),
        (0.5, "1", 1.0),
        (0.5, ".25", 0.25),
        (0.5, "1e-3", 0.001),
        (False, "True", True),
        ("a", "007", "007"),
        ("a", "1", "1"),
        (None, "Not Toxic", "Not Toxic"),
        ({"a": 1}, "{ b = 2 }", {"b": 2}),
    ],
)
def test_an_override_is_parsed_as_the_type_of_the_old_value(old, raw_value, expected):
    document = {"stage": [{"name": "s", "params": {"p": old}}]}
    overrides.apply_overrides(document, overrides.parse_overrides([f"s.p = {raw_value}"]))
    assert repr(document["stage"][0]["params"]["p"]) == repr(expected)


TOML_VALUES = st.recursive(
    st.integers() | st.floats() | st.text(max_size=5) | st.booleans(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "run", "grid", "x"]), inner)
    ),
    max_leaves=8,
)


@given(
    st.dictionaries(
        st.sampled_from(["name", "data", "stage", "primary", "table", "report", "x"]), TOML_VALUES
    )
)
def test_any_invalid_document_raises_an_input_error(document):
    with pytest.raises(InputError, match=r"p\.toml: "):
        validate_protocol(document, "p.toml")
