"""Generate docs/cli.md from the commands' help texts."""

import inspect
from pathlib import Path

import typer

from registry.cli.app import app

PAGE = Path(__file__).parents[1] / "docs" / "cli.md"

INTRODUCTION = """# Commands

Generated from the commands' own help by `make reference`.

| Exit code | Meaning |
|---|---|
| 0 | done |
| 1 | a job or a check failed |
| 2 | bad usage or input |
| 3 | refused by a guard |
| 130, 143 | stopped by Ctrl-C or SIGTERM |

With `--format json`, standard output holds a list of objects and nothing else.
"""


def iter_commands(command, path=("sealbook",)):
    children = getattr(command, "commands", {})
    if not children or command.params:
        yield " ".join(path), command
    for name, child in children.items():
        yield from iter_commands(child, (*path, name))


def _format_parameter_row(parameter):
    name = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "option":
        name = ", ".join(parameter.opts) + ("" if parameter.is_flag else f" {name}")
    return f"| `{name}` | {parameter.help or ''} |"


def render_cli_reference():
    parts, tables = [INTRODUCTION], {}
    for name, command in iter_commands(typer.main.get_command(app)):
        description, _, example = inspect.cleandoc(command.help).partition("Example: ")
        parts += [f"## `{name}`\n", description.strip() + "\n"]
        parts += [f"Example: `{example.strip()}`\n"] if example else []
        table = "\n".join(
            ["| Argument or option | Meaning |", "|---|---|", *map(_format_parameter_row, command.params), ""]
        )
        if len(command.params) > 5 and table in tables:
            parts.append(f"It takes the same options as `{tables[table]}`.\n")
        elif command.params:
            tables[table] = name
            parts.append(table)
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render_cli_reference())
