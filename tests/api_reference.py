"""Generate docs/api.md from the signatures and Google-style docstrings of the public Python API."""

import inspect
import pkgutil
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import sealbook

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
LINE_WIDTH = 90

INTRODUCTION = """# Python API

Generated from the docstrings by `make reference`. `sealbook.__version__` is the installed release.
The [glossary](glossary.md) defines the terms.
"""

# The public names outside `sealbook.__all__`, each with its public methods.
ADDITIONAL_NAMES = {
    "sealbook.lightning.SealbookLogger": [],
    "sealbook.transformers.SealbookCallback": [],
    "sealbook.optuna.SealbookCallback": ["__call__"],
    "analyses.risk.certify": [],
    "analyses.risk.examples_needed": [],
    "analyses.layerdrop.random_drop.MaskTotals": ["from_rows"],
    "analyses.layerdrop.random_drop.expected_scores": [],
    "runners.earlyexit.classifier.Classifier": ["load", "classify"],
    "runners.earlyexit.classifier.Answer": [],
}

# The public members of exported classes that inherit some, or that also have members for internal use.
MEMBER_OVERRIDES = {
    "sealbook.Chart": [],
    "sealbook.SealbookError": [],
    "sealbook.Section": [],
    "sealbook.Series": [],
    "sealbook.Study": ["data", "stage", "script", "claim", "run"],
}

# Users get instances of these classes from a function or as an argument, so their constructors are private.
PRIVATE_CONSTRUCTORS = {"Job", "Input", "Reader", "Classifier", "MaskTotals"}

SECTION_TITLES = ("Args", "Attributes", "Returns", "Yields", "Raises")
LIST_SECTIONS = ("Args", "Attributes", "Raises")


@dataclass(frozen=True)
class Entry:
    """One name of the reference. `signature` is None unless users call the name."""

    name: str
    heading_level: int
    docstring: str
    signature: inspect.Signature | None = None


def read_signature(function):
    """Return the signature of `function`, with its annotations as source text and without `self`."""
    # Imported here because pytest also collects this module on GPU hosts, whose Python 3.12 lacks it.
    from annotationlib import Format

    signature = inspect.signature(function, annotation_format=Format.STRING)
    return signature.replace(parameters=[p for p in signature.parameters.values() if p.name != "self"])


def list_public_members(name, cls):
    """Return the names of the public methods and properties of `cls`, whose public name is `name`."""
    if (member_names := (MEMBER_OVERRIDES | ADDITIONAL_NAMES).get(name)) is not None:
        return member_names
    return [
        member_name
        for member_name, member in vars(cls).items()
        if not member_name.startswith("_")
        and (inspect.isfunction(member) or isinstance(member, property | cached_property | classmethod))
    ]


def iter_class_entries(name, cls) -> Iterator[Entry]:
    """Yield the entry of `cls`, and then one for each of its public members."""
    docstring, signature = inspect.getdoc(cls) or "", None
    # Users pass only a message to an exception.
    if cls.__name__ not in PRIVATE_CONSTRUCTORS and not issubclass(cls, Exception):
        signature = read_signature(cls).replace(return_annotation=inspect.Signature.empty)
        _, args_heading, sections = (inspect.getdoc(cls.__init__) or "").partition("Args:")
        docstring = f"{docstring}\n\n{args_heading}{sections}".strip()
    yield Entry(name, 2, docstring, signature)
    for member_name in list_public_members(name, cls):
        member = getattr(cls, member_name)
        signature = read_signature(member) if inspect.isroutine(member) and callable(member) else None
        yield Entry(f"{cls.__name__}.{member_name}", 3, inspect.getdoc(member) or "", signature)


def iter_entries() -> Iterator[Entry]:
    """Yield an entry for each public class, function, method, property and type alias."""
    exported_names = [f"sealbook.{name}" for name in sealbook.__all__ if name != "__version__"]
    for name in [*exported_names, *ADDITIONAL_NAMES]:
        value = pkgutil.resolve_name(name)
        if inspect.isclass(value):
            yield from iter_class_entries(name, value)
        elif inspect.isfunction(value):
            yield Entry(name, 2, inspect.getdoc(value) or "", read_signature(value))
        else:
            yield Entry(name, 2, f"A type alias of `{strip_modules(repr(value))}`.")


def split_sections(docstring):
    """Return the docstring as (title, text) pairs. The title is None for text outside any section."""
    pattern = rf"^({'|'.join(SECTION_TITLES)}):\n((?:(?: +.*)?\n)*)"
    parts = [None, *re.split(pattern, docstring + "\n", flags=re.M)]
    sections = []
    while parts:
        title, text, *parts = parts
        sections.append((title, text))
        if title:
            parts.insert(0, None)
    return [(title, text) for title, text in sections if text.strip()]


def parse_items(text):
    """Return the `name: description` items of a section as pairs, each description on one line."""
    items = re.split(r"\n(?=\S)", inspect.cleandoc("\n" + text))
    return [tuple(" ".join(part.split()) for part in item.partition(":")[::2]) for item in items]


def list_undocumented_parameters(entry):
    """Return the parameters of `entry` that neither Args nor, for a record's fields, Attributes describes."""
    documented_names = {
        name.strip(" *")
        for title, text in split_sections(entry.docstring)
        if title in ("Args", "Attributes")
        for names, description in parse_items(text)
        if description
        for name in names.split(",")
    }
    parameters = entry.signature.parameters if entry.signature else ()
    return [name for name in parameters if name not in documented_names]


def strip_modules(annotation):
    """Remove the module qualifiers from the type names in `annotation`, since most modules are private."""
    return re.sub(r"\b(?:[a-z_]\w*\.)+(?=\w)", "", annotation)


class SourceText(str):
    """Text that `inspect.Signature` prints without quotes."""

    __repr__ = str.__str__


def format_signature(name, signature):
    """Return `name` with its signature, with one parameter a line if those exceed LINE_WIDTH."""

    def format_annotation(annotation):
        return annotation if annotation is signature.empty else SourceText(strip_modules(annotation))

    parameters = [
        parameter.replace(
            annotation=format_annotation(parameter.annotation),
            default=SourceText("...") if repr(parameter.default) == "<factory>" else parameter.default,
        )
        for parameter in signature.parameters.values()
    ]
    signature = signature.replace(
        parameters=parameters, return_annotation=format_annotation(signature.return_annotation)
    )
    return name + signature.format(max_width=LINE_WIDTH - len(name))


def render_section(title, text):
    if title is None:
        return text.strip("\n")
    if title in LIST_SECTIONS:
        items = [f"- `{name}`: {description}" for name, description in parse_items(text)]
        return "\n".join([f"**{title}**\n", *items])
    return f"**{title}:** {' '.join(text.split())}"


def render_page():
    """Return the Markdown of docs/api.md."""
    parts = [INTRODUCTION.strip()]
    for entry in iter_entries():
        parts.append(f"{'#' * entry.heading_level} `{entry.name}`")
        if entry.signature is not None:
            # Not `python`, since tests/test_manual.py executes those blocks.
            parts.append(f"```py\n{format_signature(entry.name.rpartition('.')[2], entry.signature)}\n```")
        parts += [render_section(title, text) for title, text in split_sections(entry.docstring)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page())
