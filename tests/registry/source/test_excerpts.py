"""Which statements of a study's source file the excerpt of a stage function includes."""

import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.errors import InputError
from registry.formats.hashing import hash_bytes
from registry.source.excerpts import build_file_excerpt

STUDY_SOURCE = '''"""A study."""
import os, json
import codecs  # noqa: F401
from math import floor, sqrt
import sealbook

os.environ["MODE"] = "a"
RATE, OTHER = 2, 3
SHOWN = [1]
SIZES = {"a": 1}
SIZES["b"] = 2
SHOWN.append(2)
MODELS = {}
print(SHOWN)
study = sealbook.Study("s")
for arm in "ab":
    study.claim(arm)

def register(model):
    MODELS[model.__name__] = model
    return model

@register
def small():
    return 1

def helper():
    return sqrt(RATE * 8)

@study.stage(grid={"seed": [1, 2]})
def train(job):
    SHOWN = 0
    return helper() + SIZES["b"] + MODELS["small"]() + SHOWN

@study.stage(needs=[train])
def evaluate(job):
    return json.dumps(floor(len(SHOWN)))

if __name__ == "__main__":
    outcome = study.run()
'''


def extract_excerpt(text, function="train"):
    return build_file_excerpt(textwrap.dedent(text), function, ["study"])


def run_excerpt(text, function):
    namespace = {"__name__": "excerpt"}
    exec(extract_excerpt(text, function), namespace)
    return namespace[function](None)


def test_an_excerpt_computes_what_the_whole_file_does(monkeypatch):
    monkeypatch.setenv("MODE", "")
    assert (run_excerpt(STUDY_SOURCE, "train"), run_excerpt(STUDY_SOURCE, "evaluate")) == (7, "2")


def test_the_hash_of_an_excerpt_never_changes():
    assert hash_bytes(extract_excerpt(STUDY_SOURCE))[:16] == "78aa1d97da38c799"


@pytest.mark.parametrize(
    ("old", "new", "changed_functions"),
    [
        ("RATE * 8", "RATE * 9", {"train"}),
        ("= 2, 3", "= 4, 3", {"train"}),
        ('SIZES["b"] = 2', 'SIZES["b"] = 3', {"train"}),
        ("append(2)", "append(3)", {"evaluate"}),
        ("floor(len", "abs(len", {"evaluate"}),
        ('= "a"', '= "b"', {"train", "evaluate"}),
        ("import codecs", "import locale", {"train", "evaluate"}),
        ("floor, sqrt", "ceil, floor, sqrt", set()),
        ("[1, 2]}", "[1, 2, 3]}", set()),
        ('in "ab"', 'in "abc"', set()),
        ("study.run()", "study.run(open=True)", set()),
        ("print(SHOWN)", "print(SIZES)\n\n# A comment\ndef unused(): ...", set()),
        ("A study.", "My study.", set()),
    ],
)
def test_an_edit_changes_only_the_functions_that_depend_on_it(old, new, changed_functions):
    edited_source = STUDY_SOURCE.replace(old, new)
    assert edited_source != STUDY_SOURCE
    assert {
        name
        for name in ("train", "evaluate")
        if extract_excerpt(STUDY_SOURCE, name) != extract_excerpt(edited_source, name)
    } == changed_functions


@pytest.mark.parametrize(
    "text",
    [
        "import random\nrng = random.Random(0)\nA = rng.random()\nB = rng.random()\ndef train(job): return B",
        "def first(): return 1\ndef train(job): return globals()['fir' + 'st']()",
        "try:\n    import no_such\nexcept ImportError:\n    no_such = 4\ndef train(job): return no_such",
        "N = 1\nN += 1\nfor i in range(3):\n    N *= 2\ndef train(job): return [N for _ in 'a']",
        "N = 1\ndef grow():\n    global N\n    N = 5\ngrow()\ndef train(job): return N",
        "class A:\n    n = 1\nclass B(A): ...\nA.n = 2\ndef train(job, b=B()): return b.n",
        "C = {'a': 1}\ndef tune(c): c['a'] = 2\nfinal = tune(C)\ndef train(job): return C",
        "C = {'a': 1}\ndef tune(): C['a'] = 2\nfinal = tune()\ndef train(job): return C",
        "C = {'a': 1}\nalias = C\nalias['a'] = 2\ndef train(job): return C",
        "C, D = {}, {}\nfor c in (C, D):\n    c['a'] = 3\ndef train(job): return C",
        "import numpy\nX = numpy.ones(3)\nhead = X[:2]\nhead *= 5\ndef train(job): return X.sum()",
        "G = 1\ndef set_up():\n    global G\n    G = 5\nok = set_up()\ndef train(job): return G",
        "import random\nrandom.seed(0)\nA = random.random()\nB = random.random()\ndef train(job): return B",
        "class A: ...\nclass B(A): ...\ndef train(job): return len(A.__subclasses__())",
        "it = iter('ab')\nprint(next(it))\nB = next(it)\ndef train(job): return B",
        "from string import *\ndef train(job): return digits",
    ],
)
def test_an_excerpt_keeps_import_time_side_effects(text):
    exec(text, namespace := {})
    assert run_excerpt(text, "train") == namespace["train"](None)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ('def train(job): return options\nif __name__ == "__main__":\n    options = 1', "options"),
        ('N = 1\ndef train(job): return N\nif __name__ == "__main__":\n    N = 50', "N"),
        ('C = {}\ndef train(job): return C\nif __name__ == "__main__":\n    C["a"] = 1', "C"),
        ("study = 1\nFOLDER = study.name\ndef train(job): return FOLDER", "FOLDER"),
        ("study = 1\ndef train(job): return study.name", "study"),
    ],
)
def test_a_name_that_jobs_would_lack_is_refused(text, name):
    with pytest.raises(InputError, match=f'"train" needs "{name}"'):
        extract_excerpt(text)


@pytest.mark.parametrize(
    ("line", "is_kept"),
    [
        ("old = np.seterr(divide='raise')", True),
        ("@register\ndef relu(): ...", True),
        ("@dataclass\nclass Other: ...", False),
        ("TABLE = np.loadtxt(ROOT / 'table.csv', max_rows=N)", False),
        ("OTHER = dict(n=N)", False),
        ("TWICE = CONFIG['n'] * 2", False),
    ],
)
def test_a_statement_is_kept_only_if_it_may_affect_the_function(line, is_kept):
    imports = "import numpy as np\nfrom dataclasses import dataclass\nfrom helper import register\n"
    constants = "N = 2\nROOT = Path(__file__).parent\nCONFIG = {'n': 1}\n"
    assert (
        line.encode()
        in extract_excerpt(f"{imports}{constants}{line}\ndef train(job): return N, ROOT, CONFIG")
    ) is is_kept


@given(st.lists(st.sets(st.integers(0, 7), max_size=3), min_size=8, max_size=8))
def test_an_excerpt_has_exactly_the_functions_that_can_be_reached(calls):
    text = "\n".join(
        f"def f{n}(): return [{', '.join(f'f{m}' for m in callees)}]" for n, callees in enumerate(calls)
    )
    reachable = [0]
    for n in reachable:
        reachable += calls[n] - set(reachable)
    assert {n for n in range(8) if f"def f{n}".encode() in extract_excerpt(text, "f0")} == set(reachable)
