"""Each documented name of an earlier release is still there. A later release may only add names."""

import ast
import importlib.util
import json
import tomllib
from pathlib import Path

import pytest

import registry
import sealbook
from tests.browser import browser, read_cells, visit_page  # noqa: F401
from tests.registry.inline import run_jobs_inline
from tests.releases import surface
from tests.releases.fixtures import RELEASES

POSITIONAL_KINDS = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")

# The fixtures' surface.json files list these, but the manual does not show them, so they may change.
UNDOCUMENTED_IMPORTS = {
    "analyses.layerdrop.random_drop.Expected",
    "analyses.risk.harm_p_value",
    "analyses.risk.net_bound",
}
UNDOCUMENTED_CONSTRUCTORS = {"Classifier", "MaskTotals"}
UNDOCUMENTED_METHODS = {"Classifier": {"run"}}
UNDOCUMENTED_ATTRIBUTES = {"exit_code", "heading"}


def accepts_old_calls(old, new):
    """The old parameters keep their kinds, order and defaults, and any new one is optional."""
    names = {parameter["name"] for parameter in old}
    positional = [parameter for parameter in old if parameter["kind"] in POSITIONAL_KINDS]
    added = [parameter for parameter in new if parameter["name"] not in names]
    return (
        [parameter for parameter in new if parameter["name"] in names] == old
        and new[: len(positional)] == positional
        and all(parameter["default"] or parameter["kind"].startswith("VAR_") for parameter in added)
    )


def iter_breaking_changes(old, new):
    """Yield each incompatibility between the `old` and `new` descriptions of a function or class."""
    if "parameters" not in old:
        return
    if old["parameters"] and not accepts_old_calls(old["parameters"], new.get("parameters", [])):
        yield f"its parameters are now {new.get('parameters')}"
    if "fields" not in old:
        return
    if new["fields"][: len(old["fields"])] != old["fields"]:
        yield f"its fields are now {new['fields']}"
    yield from (f"it is no longer a {base}" for base in old["bases"] if base not in new["bases"])
    attributes = [name for name in old["attributes"] if name not in UNDOCUMENTED_ATTRIBUTES]
    yield from (f"it has no {n}" for n in attributes if n not in (*new["attributes"], *new["fields"]))
    for name, parameters in old["methods"].items():
        if name not in new["methods"]:
            yield f"it has no method {name}"
        elif not accepts_old_calls(parameters, new["methods"][name]):
            yield f"the parameters of {name} are now {new['methods'][name]}"


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, d=0, *, e=None, c=2, **more: None, True),
        (lambda a, d=0, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (lambda a, b=1, *, c=3: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda x, b=1, *, c=2: None, False),
    ],
)
def test_the_comparison_of_signatures_allows_only_new_optional_parameters(new, accepted):
    old = surface.describe_parameters(lambda a, b=1, *, c=2: None)
    assert accepts_old_calls(old, surface.describe_parameters(new)) is accepted


def test_both_packages_export_every_name(release):
    for name in release.surface["python"]["registry"]:
        assert name in registry.__all__ and name in sealbook.__all__
        assert getattr(sealbook, name) is getattr(registry, name)


def drop_undocumented_members(name, description):
    """Return the `description` of the function or class `name`, without what the manual does not show."""
    if name in UNDOCUMENTED_CONSTRUCTORS:
        description = description | {"parameters": [], "fields": []}
    if excluded := UNDOCUMENTED_METHODS.get(name):
        methods = {key: value for key, value in description["methods"].items() if key not in excluded}
        description = description | {"methods": methods}
    return description


def test_every_import_keeps_its_members_and_signatures(release):
    breaking_changes = [
        f"{module}.{name}: {change}"
        for module, names in release.surface["python"].items()
        for name, old in names.items()
        if f"{module}.{name}" not in UNDOCUMENTED_IMPORTS
        for change in iter_breaking_changes(
            drop_undocumented_members(name, old),
            surface.describe(getattr(importlib.import_module(module), name)),
        )
    ]
    assert breaking_changes == []


def test_every_adapter_module_defines_its_class():
    """The modules are parsed, since importing Lightning and Transformers takes seconds."""
    adapters = {item for release in RELEASES for item in release.surface.get("adapters", {}).items()}
    assert adapters
    assert [(module, name) for module, name in adapters if name not in parse_class_names(module)] == []


def parse_class_names(module):
    statements = ast.parse(Path(importlib.util.find_spec(module).origin).read_text("utf-8")).body
    return {statement.name for statement in statements if isinstance(statement, ast.ClassDef)}


def test_a_running_job_and_its_input_keep_their_members(release, lab):
    for name, content in surface.PROBE.items():
        lab.write(name, content)
    with run_jobs_inline():
        lab.ok("run", "probe.toml")
    new = {row["name"]: json.loads(row["spec"]) for row in lab.sql(surface.PROBED)}
    old = release.surface["members"]
    assert [f"{name}.{member}" for name in old for member in old[name] if member not in new[name]] == []


def is_backward_compatible(old, new):
    """An argument or option may become optional, and may gain choices."""
    keys = [key for key in ("takes_value", "repeats") if key in old] + ["default"] * (not old["required"])
    return (
        all(new[key] == old[key] for key in keys)
        and new["required"] <= old["required"]
        and (not new.get("choices") or set(new["choices"]) >= set(old["choices"]) != set())
    )


def test_every_command_keeps_its_arguments_and_flags(release):
    commands = surface.commands()
    for name, old in release.surface["commands"].items():
        assert name in commands
        arguments, options = commands[name]["arguments"], commands[name]["options"]
        assert len(arguments) >= len(old["arguments"]), name
        for old_parameter, new_parameter in zip(old["arguments"], arguments, strict=False):
            assert is_backward_compatible(old_parameter, new_parameter), (name, old_parameter, new_parameter)
        for flag, old_parameter in old["options"].items():
            assert flag in options and is_backward_compatible(old_parameter, options[flag]), (name, flag)
        added = [*arguments[len(old["arguments"]) :], *(options[f] for f in options.keys() - old["options"])]
        assert not any(parameter["required"] for parameter in added), name


def iter_dotted_keys(section, prefix=""):
    for key, value in section.items():
        yield prefix + key
        for entry in value if isinstance(value, list) else [value]:
            if isinstance(entry, dict):
                yield from iter_dotted_keys(entry, f"{prefix}{key}.")


def test_every_protocol_key_is_still_accepted(release, lab):
    release.unpack("project", lab.directory)
    lab.ok("budget", "set", "cloud", "--cap", 30, "--hourly", 1)
    used = set()
    for protocol in lab.directory.glob("*.toml"):
        assert lab.json("plan", protocol)
        used.update(iter_dotted_keys(tomllib.loads(protocol.read_text("utf-8"))))
    assert used >= set(release.surface["protocol_keys"])


@pytest.mark.parametrize("origin", ["sqlite", "postgres"])
def test_every_view_begins_with_its_old_columns_in_order(release, labs, origin):
    """A new registry runs the same migrations as an upgraded one."""
    lab, _ = labs.get_read_only(release, origin)
    with lab.client() as client:
        for view, old in release.surface["views"].items():
            columns = [column[0] for column in client.execute(f"SELECT * FROM {view} LIMIT 0").description]
            assert columns[: len(old)] == old, view


def test_every_built_in_study_is_still_listed(release, lab):
    study_names = {row["study"] for row in lab.json("studies")}
    assert study_names >= set(release.surface["built_in"])


def test_a_users_section_still_has_its_script_functions(release, labs, browser, tmp_path):  # noqa: F811
    lab, _ = labs.get_read_only(release)
    lab.ok("report", "amended.toml", "-o", tmp_path / "page.html")
    with visit_page(browser, tmp_path / "page.html") as page:
        names = release.surface["script_functions"]
        kinds = page.evaluate("names => names.map(name => typeof sealbook[name])", names)
        assert dict(zip(names, kinds, strict=True)) == dict.fromkeys(names, "function")
        assert page.locator("#mine b[title=third]").text_content() == "0.3333"
        assert page.locator("#mine > select option").all_text_contents() == ["first", "second"]
        assert read_cells(page.locator("#mine > table")) == [["half", "0.50"]]
        assert page.locator("#mine figure svg").count() > 0
