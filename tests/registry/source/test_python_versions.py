"""A source hash does not depend on the Python version. Expected values are those of 0.2.0 on Python 3.11."""

import textwrap
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.model.source import EXCERPT_HEADER
from registry.source import capture, excerpts, notebooks
from registry.source.global_names import find_global_names
from tests.registry import projects
from tests.registry.notebook import Notebook


def get_excerpt(text):
    return (
        excerpts.build_file_excerpt(textwrap.dedent(text), "train", ["study"])
        .removeprefix(EXCERPT_HEADER)
        .decode()
    )


def get_notebook_excerpt(*cells):
    notebook = Notebook()
    for cell in cells:
        notebook.run(cell)
    return notebooks.build_notebook_excerpt(notebook.names, "train", []).removeprefix(EXCERPT_HEADER).decode()


def call_train(text):
    exec(text, namespace := {"__name__": "study"})
    return namespace["train"](None)


NAME_VECTORS = [
    ("A = [k for k in xs if k > n]", "A", "n xs"),
    ("A = {k: v for k, v in xs for j in k}", "A", "xs"),
    ("A = sum(k for k in k)", "A", "k sum"),
    ("def f(): return [lr for lr in a], [lr * b for b in c]", "f", "a c lr"),
    ("def f(a: A = b, *c: C, d=e) -> R:\n    x: T = a\n    y: U", "f", "A C R T U b e"),
    ("x: T", "x", "T"),
    ("(x): T", "", "T"),
    ("class C(B, m=M):\n    n: N = 1\n    date: date\n    def f(self): return n", "C", "B M N n"),
    ("class C:\n    n = 1\n    m = [n for _ in range(n)]", "C", "n range"),
    ("class C:\n    def f(self): return __x, __y__", "C", "_C__x __y__"),
    ("def f(a):\n    def g():\n        nonlocal a\n        a = b\n        return a", "f", "b"),
    ("def f(a):\n    def g():\n        global a\n        return lambda: a", "f", "a"),
    ("def f(): return [y := k for k in xs], y", "f", "xs"),
    ("def top(a): return a", "top", "a"),
    ("f = lambda a, b=a: a + b + c", "f", "a c"),
    ("try: import a.b, c as d\nexcept E as e: del z", "a d e z", "E"),
    ("match a:\n    case P(x=[b, *c]) | {1: b, **c} if d: pass", "b c", "P a d"),
    ("with a as b: print(f'{c!r:{d}}', e := 1)", "b e", "a c d print"),
    ("n += m", "n", "m"),
]


@pytest.mark.parametrize(
    ("text", "bound", "used"),
    [
        *NAME_VECTORS,
        # Python 3.11 cannot parse these.
        ("type Pair[T: Bound] = tuple[T, U]", "Pair", "Bound U tuple"),
        ("def f[T](a: T) -> U: return T", "f", "U"),
        ("class C[T](B[T]):\n    def f(self): return T", "C", "B"),
        ("A = [*k for k in xs], {**k for k in ys}, t'{z}'", "A", "xs ys z"),
    ],
)
def test_bound_and_used_global_names_match_the_vectors(text, bound, used):
    names = find_global_names(text)
    assert (sorted(names.bound), sorted(names.used)) == (bound.split(), used.split())


EXCERPT_VECTORS = [  # each file, and the indices of the lines that its excerpt has
    ("A = [k for k in 'ab']\nB = [k for k in 'cd']\ndef train(job): return A", [0, 2]),
    ("import os\nfrom pathlib import Path\ndef train(job):\n    p: Path = 1", [1, 2, 3]),
    ("k = 1\nA = {k: 0 for k in 'ab'}\ndef train(job): return k", [0, 2]),
    ("import profiling\n@profiling.register\ndef other(): ...\ndef train(job): ...", [0, 1, 2, 3]),
    ("import asyncore\n@asyncore.wrap\ndef other(): ...\ndef train(job): ...", [3]),
    ("from . import a as b\nimport c.d\ndef train(job): return b, c", [0, 1, 2]),
]


@pytest.mark.parametrize(("text", "line_indices"), EXCERPT_VECTORS)
def test_excerpts_match_the_vectors(text, line_indices):
    assert get_excerpt(text).splitlines() == [text.splitlines()[index] for index in line_indices]


@pytest.mark.parametrize(
    "text",
    [
        "lr = 2\ndef train(job): return [lr for lr in 'ab'], [lr * n for n in (1, 2)]",
        "best = 0\nrunning = [best := max(best, n) for n in (1, 3, 2)]\ndef train(job): return best",
        "calls = 0\ndef train(job):\n    global calls\n    calls += 1",
        "seed = 3\nclass Config:\n    seed = seed\ndef train(job): return Config.seed",
        "type Pair = tuple[Item, Item]\nItem = int\ndef train(job): return Pair.__value__",
        "lazy import no_such_module\ndef train(job): return job and no_such_module",
        "lazy from no_such_module import thing\ndef train(job): return job and thing",
        "__lazy_modules__ = ['absent']\nimport absent\ndef train(job): return job and absent",
        "__lazy_modules__ = []\n__lazy_modules__.append('ab')\nimport ab\ndef train(job): return job and ab",
    ],
)
def test_an_excerpt_runs_as_its_file_does(text):
    assert call_train(get_excerpt(text)) == call_train(text)


_NAMES = st.sampled_from("abc")
_EXPRESSIONS = st.recursive(
    _NAMES,
    lambda inner: st.one_of(
        st.builds("({} + {})".format, inner, inner),
        st.builds("sum([{} for {} in [{}]])".format, inner, _NAMES, inner),
        st.builds("sum({} for {} in [{}])".format, inner, _NAMES, inner),
        st.builds("(lambda {}: {})({})".format, _NAMES, inner, inner),
    ),
    max_leaves=6,
)


@given(_EXPRESSIONS)
def test_the_global_names_of_an_expression_are_those_that_evaluating_it_looks_up(expression):
    class RecordingNamespace(dict):
        def __missing__(self, name):
            return self.setdefault(name, sum if name == "sum" else 1)

    eval(f"lambda: {expression}", namespace := RecordingNamespace())()
    assert find_global_names(expression).used == namespace.keys() - {"__builtins__"}


@pytest.mark.parametrize(
    ("module", "is_captured"), [("compression", True), ("profiling", True), ("chunk", False)]
)
def test_first_party_modules_do_not_follow_the_interpreters_standard_library(lab, module, is_captured):
    lab.write(f"{module}.py", "")
    stage = lab.write("train.py", f"import {module}\ndef train(job): ...")
    assert (
        f"{module}.py" in capture.capture_source(f"{stage}:train", lab.directory, "train").files
    ) is is_captured


IMPORT_VECTORS = [
    ("re", "match", "re.match"),
    ("warnings", "filterwarnings", "warnings.filterwarnings"),
    ("os.path", "normpath", "posixpath.normpath"),
    ("os.path", "join", "posixpath.join"),
    ("decimal", "getcontext", "decimal.getcontext"),
    ("functools", "reduce", "_functools.reduce"),
    ("functools", "partial", "functools.partial"),
    ("collections", "defaultdict", "collections.defaultdict"),
    ("pathlib", "Path", "pathlib.Path"),
    ("datetime", "datetime", "datetime.datetime"),
    ("numpy.random", "default_rng", "numpy.random.default_rng"),
]


@pytest.mark.parametrize(("module", "name", "path"), IMPORT_VECTORS)
def test_a_notebook_excerpt_binds_an_imported_name_by_a_stable_path(module, name, path):
    definition = f"def train(job): return {name}"
    expected = f"import {path.rpartition('.')[0]}\n{name} = {path}\n{definition}\n"
    assert get_notebook_excerpt(f"from {module} import {name}", definition) == expected


@pytest.mark.parametrize(
    ("cell", "expression", "expected"),
    [
        ("Item = int\ntype Pair[T] = tuple[T, Item]", "Pair.__value__.__args__[1]", int),
        ("lazy import xml.dom.minidom", "xml.dom.minidom.parseString('<a/>').firstChild.tagName", "a"),
        ("lazy from math import sqrt as root", "root(4)", 2),
        ("TABLE = frozendict(a=frozendict(b=1))", "repr(TABLE)", "frozendict({'a': frozendict({'b': 1})})"),
    ],
)
def test_a_notebook_stage_may_use_the_newer_language_features(cell, expression, expected):
    assert call_train(get_notebook_excerpt(cell, f"def train(job): return {expression}")) == expected


def test_a_notebook_excerpt_is_the_same_before_and_after_a_submodule_is_first_used(tmp_path, monkeypatch):
    (package := tmp_path / "on_demand").mkdir()
    (package / "part.py").write_text("")
    (package / "__init__.py").write_text(
        "import importlib\ndef __getattr__(name):\n"
        "    if name != 'part': raise AttributeError(name)\n"
        "    return importlib.import_module('on_demand.part')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    cells = ["import on_demand", "def train(job): return on_demand.part"]
    assert get_notebook_excerpt(*cells) == get_notebook_excerpt(*cells, "train(None)")


STUDY = """\
import sealbook
from pathlib import Path
RATES = [k for k in (1, 2)]
SIZES = [k for k in (3, 4)]
study = sealbook.Study("p")

@study.stage
def train(job):
    unused: Path = None
    job.log({"value": sum(RATES)})
"""
_TRAIN = STUDY.partition("@study.stage\n")[2].rstrip()
_IMPORT, _RATES, _SIZES = STUDY.splitlines()[1:4]


@pytest.mark.usefixtures("inline_jobs")
@pytest.mark.parametrize(
    "statements",
    [[_IMPORT, _RATES, _SIZES, _TRAIN], [_RATES, _SIZES, _TRAIN]],
    ids=["python3.12", "python3.14"],
)
def test_an_excerpt_that_0_2_0_made_on_a_newer_python_repeats_no_job_until_an_edit(lab, statements):
    lab.write("p.py", STUDY)
    with mock.patch.object(
        excerpts, "build_file_excerpt", return_value=excerpts.assemble_excerpt(statements)
    ):
        lab.ok("run", "p.py")
    lab.ok("run", "p.py")
    assert projects.count_attempts(lab) == 1
    lab.edit("p.py", "(1, 2)", "(1, 5)")
    lab.ok("run", "p.py")
    assert (projects.count_attempts(lab), projects.list_logged_values(lab)) == (2, [6])


@pytest.mark.usefixtures("inline_jobs")
@pytest.mark.parametrize("added_line", ["import json  # noqa: F401", "RATES.append(3)", "RATES += [3]"])
def test_a_registered_excerpt_is_replaced_once_it_lacks_a_statement(lab, added_line):
    lab.write("p.py", STUDY)
    lab.ok("run", "p.py")
    lab.edit("p.py", "study = ", f"{added_line}\nstudy = ")
    lab.ok("run", "p.py")
    assert projects.count_attempts(lab) == 2
