"""The public surface as plain data. A release's script and the tests describe it with the same functions."""

import dataclasses
import enum
import inspect
import textwrap
import typing

import typer

from registry.cli.app import app

# Only a running job shows the attributes of a `Job` and an `Input`, so this study records them.
PROBE = {
    "probe.toml": textwrap.dedent("""
        name = "probe"
        stage = [
            { name = "first", run = "probe.py:first" },
            { name = "second", run = "probe.py:second", needs = ["first"] },
        ]
    """),
    "probe.py": textwrap.dedent("""
        def first(job):
            job.log({"loss": 1.0})

        def second(job):
            for name, instance in (("Job", job), ("Input", job.input("first"))):
                job.policy(name, [member for member in dir(instance) if not member.startswith("_")])
    """),
}
PROBED = "SELECT name, spec FROM policies WHERE study = 'probe'"


def describe_parameters(function):
    """Return each parameter's name, kind and the `repr` of its default (None if it has no default)."""
    return [
        {"name": p.name, "kind": p.kind.name, "default": None if p.default is p.empty else repr(p.default)}
        for p in inspect.signature(function).parameters.values()
    ]


def describe(api_object):
    if inspect.isfunction(api_object):
        return {"parameters": describe_parameters(api_object)}
    if not inspect.isclass(api_object):
        return {}
    fields = (
        [field.name for field in dataclasses.fields(api_object)]
        if dataclasses.is_dataclass(api_object)
        else []
    )
    fields += getattr(api_object, "_fields", [])
    non_builtin_bases = [base for base in api_object.__mro__ if base.__module__ != "builtins"]
    names = {name for base in non_builtin_bases for name in vars(base)}
    members = {
        name: getattr(api_object, name)
        for name in sorted(names - set(fields))
        if not name.startswith("_") or name in ("__enter__", "__exit__")
    }
    return {
        # Users construct only the records. A `Job`, an `Input` or a `Reader` is handed to them.
        "parameters": describe_parameters(api_object) if fields else [],
        "bases": [base.__name__ for base in api_object.__mro__[1:-1]],
        "fields": fields,
        "methods": {name: describe_parameters(m) for name, m in members.items() if callable(m)},
        "attributes": [name for name, member in members.items() if not callable(member)],
    }


def commands(command=None, name="sealbook"):
    """Return every command's arguments in order, and its options by flag."""
    command = command or typer.main.get_command(app)
    arguments, options = [], {}
    for param in command.params:
        properties = {"required": param.required, "default": getattr(param.default, "value", param.default)}
        if param.param_type_name == "argument":
            arguments.append({"name": param.metavar or param.name.upper(), **properties})
            continue
        kind = typing.get_type_hints(command.callback).get(param.name)
        choices = [choice.value for choice in kind] if isinstance(kind, enum.EnumType) else []
        properties |= {"takes_value": not param.is_flag, "repeats": param.multiple, "choices": choices}
        options |= dict.fromkeys([*param.opts, *param.secondary_opts], properties)
    descriptions = {name: {"arguments": arguments, "options": options}}
    for child, subcommand in getattr(command, "commands", {}).items():
        descriptions |= commands(subcommand, f"{name} {child}")
    return descriptions
