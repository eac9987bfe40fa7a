"""The modules that the fork server imports before it forks a job."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import registry
from registry.execution.worker import preload
from registry.model.source import Source
from tests.registry import toy

SET_VARIABLE = 'os.environ["HF_HOME"] = "models"'
needs_lazy_imports = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")


def list_preloaded_modules(directory, text, **modules):
    files = {f"{name}.py": content.encode() for name, content in {"stage": text, **modules}.items()}
    return preload.plan_preload(Source("stage.py:work", files, str(directory))).modules


@needs_lazy_imports
@pytest.mark.parametrize("last_line", [SET_VARIABLE, "pass"])
@pytest.mark.parametrize(
    "lines",
    [
        "lazy import scipy",
        "lazy from scipy import stats",
        '__lazy_modules__ = ["scipy"]\nimport scipy',
        '__lazy_modules__: set = {"scipy.stats"}\nfrom scipy.stats import norm',
        "lazy import helper",
    ],
)
def test_a_lazy_import_is_not_preloaded(tmp_path, lines, last_line):
    text = f"import os, numpy\n{lines}\n{last_line}"
    assert list_preloaded_modules(tmp_path, text, helper="import scipy") == ("numpy",)


@needs_lazy_imports
@pytest.mark.parametrize(
    "text",
    [
        f'NAMES = ["scipy"]\n__lazy_modules__ = NAMES\nimport os, scipy\n{SET_VARIABLE}',
        "lazy import settings\nclass Model(settings.Base): pass\nimport scipy",
    ],
    ids=["computed names", "resolved by a definition"],
)
def test_no_library_is_preloaded_if_a_lazy_import_may_set_a_variable_first(tmp_path, text):
    assert list_preloaded_modules(tmp_path, text, settings=f"import os\n{SET_VARIABLE}\nBase = object") == ()


@pytest.mark.parametrize(
    ("statement", "is_preloaded"),
    [
        ('home = os.environ["HOME"] + os.environ.get("USER") + str(os.environ.copy())', True),
        ('print("environment")  # os.environ["A"] = "1"', True),
        ('os.environ["A"] += "1"', False),
        ('del os.environ["A"]', False),
        ('os.environ.setdefault("A", "1")', False),
        ('os.environ[os.putenv("A", "1")]', False),
        ("from os import environ as variables; print()", False),
        ('exec("os.environ.clear()")', False),
        ('sys.path.insert(0, "lib")', False),
        ("import hydra.utils; print()", False),
    ],
)
def test_a_library_is_not_preloaded_after_code_that_may_change_the_environment(
    tmp_path, statement, is_preloaded
):
    modules = list_preloaded_modules(tmp_path, f"import os, sys\n{statement}\nimport scipy")
    assert modules == (("scipy",) if is_preloaded else ())


def test_an_eager_import_is_preloaded_unless_the_environment_makes_it_lazy(tmp_path, monkeypatch):
    text = f"import os, scipy\n{SET_VARIABLE}"
    assert list_preloaded_modules(tmp_path, text) == ("scipy",)
    monkeypatch.setenv("PYTHON_LAZY_IMPORTS", "all")
    assert list_preloaded_modules(tmp_path, text) == ()


@needs_lazy_imports
@pytest.mark.slow
def test_a_lazy_library_is_loaded_at_first_use_and_its_version_is_recorded(lab):
    protocol = toy.write_one_stage(lab, "pass")
    source = f"""
        import os, sys
        lazy import scipy
        {SET_VARIABLE}

        def work(job):
            before = "scipy" in sys.modules
            scipy.__version__
            job.policy("loaded", [before, "scipy" in sys.modules, sys.get_lazy_imports_filter()])
        """
    lab.write("one.py", source)
    lab.ok("run", protocol)
    assert json.loads(*lab.column("SELECT spec FROM policies")) == [False, True, None]
    assert "scipy" in json.loads(*lab.column("SELECT packages FROM attempts"))


@needs_lazy_imports
@pytest.mark.slow
def test_the_lazy_imports_of_sealbook_are_resolved_before_the_fork(lab, tmp_path_factory):
    copy = tmp_path_factory.mktemp("installed")
    for package in ("registry", "migrations"):
        shutil.copytree(Path(registry.__file__).parents[1] / package, copy / package)
    with (copy / "registry/job/job.py").open("a") as file:
        file.write('__lazy_modules__ = ["wave"]\nimport wave\n')
    lab.env["PYTHONPATH"] = os.pathsep.join([str(copy), os.environ["PYTHONPATH"]])
    lab.ok("run", toy.write_one_stage(lab, 'import sys\njob.log({"loaded": "wave" in sys.modules})'))
    assert lab.column("SELECT value FROM metrics") == [1]


@pytest.mark.slow
def test_a_fork_server_that_preloads_pandas_has_one_thread_when_it_forks(lab):
    protocol = toy.write_one_stage(lab, "pass")
    source = """
        import pandas, psutil

        def work(job):
            parent = psutil.Process().parent()
            is_preloaded = any("pandas" in region.path for region in parent.memory_maps())
            job.policy("parent", [is_preloaded, parent.num_threads()])
        """
    lab.write("one.py", source)
    lab.env["PYTHONWARNINGS"] = "always:This process:DeprecationWarning"
    lab.ok("run", protocol)
    assert json.loads(*lab.column("SELECT spec FROM policies")) == [True, 1]
    assert lab.ok("logs", 1) == "Attempt 1 at job 1 (work): done\nNo output of it is kept.\n"
