"""Helpers for certificates, which are statistical guarantees about a prediction policy.

A certificate has one or more risks. Each risk is an upper bound on a loss, over all examples or one class.
"""

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from registry.errors import InputError, suggest_name

if TYPE_CHECKING:
    from registry.formats.arrays import Arrays

MULTIPLE_RISKS_LOSS = "several"  # the `loss` in the row of a certificate that has `risks`
UNNAMED_RISK = ""  # the name of the single risk of a certificate without `risks`

_LOSS_DESCRIPTIONS = {"harm": "harm", "net": "harm minus repair", "error": "error among the answers"}


def get_risks(terms: Mapping[str, Any]) -> Mapping[str, Mapping[str, Any]]:
    """Return the settings of each risk (an upper bound on a loss) in a statistical guarantee, by name.

    Args:
        terms: The guarantee as a dict, either as a stage declares it under `certifies` or as it was computed.
            If the dict has no "risks" key, it describes a single risk, and the dict itself is returned under
            the name `UNNAMED_RISK`.
    """
    risks: Mapping[str, Mapping[str, Any]] = terms.get("risks", {UNNAMED_RISK: terms})
    return risks


def add_risk_sample_sizes(
    declared: Mapping[str, Any], n: int, read_split: Callable[[], "Arrays | None"]
) -> dict[str, dict[str, Any]]:
    """Return the settings of each risk (an upper bound on a loss) by name, with its sample size as "n".

    A risk's optional "among" entry maps column names to required values. If it is set, the sample size is the
    number of examples that match. Otherwise it is the size of the whole data split.

    Args:
        declared: A stage's `certifies` setting, which declares the risks, as a dict.
        n: The number of examples in the split on which the risks are tested.
        read_split: A function that returns the split's columns. It is called only if a risk has "among". If
            it returns None, such a risk gets no "n".
    """
    risks = get_risks(declared)
    columns = read_split() if any(risk.get("among") for risk in risks.values()) else None
    risks_with_sizes = {}
    for name, risk in risks.items():
        terms = risks_with_sizes[name] = {key: risk[key] for key in ("loss", "alpha", "among") if key in risk}
        if not risk.get("among"):
            terms["n"] = n
        elif columns is not None:
            location = f'Risk "{name}" concerns one class, but split "{declared["split"]}"'
            terms["n"] = _count_class_examples(columns, risk["among"], location)
    return risks_with_sizes


def _count_class_examples(columns: "Arrays", among: Mapping[str, Any], location: str) -> int:
    """Count the examples in `columns` that match `among`, a mapping from column name to required value.

    Args:
        location: The text with which each error message starts.
    """
    is_member: Any = True
    for name, value in among.items():
        if (column := columns.get(name)) is None:
            raise InputError(f'{location} has no column "{name}". {suggest_name(name, columns)}')
        is_text = column.dtype.kind in "OU"
        if column.ndim != 1 or not (is_text or column.dtype.kind in "biuf"):
            raise InputError(
                f'{location} does not have one number or text for each example in "{name}". '
                "Have the loader add a column that does, and name it in among."
            )
        if is_text != isinstance(value, str):
            column_kind, suggestion = (
                ("text", "in quotes") if is_text else ("numbers", "as a number, without quotes")
            )
            raise InputError(
                f'{location} has {column_kind} in "{name}". Write the value in among {suggestion}.'
            )
        is_member = is_member & (column == value)
    return int(is_member.sum())


def format_column_filter(among: Mapping[str, Any]) -> str:
    """Format `among`, a mapping from column name to required value, as a condition such as `label = 1`."""
    return " and ".join(f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in among.items())


def describe_risk_examples(risk: Mapping[str, Any]) -> str:
    """Return a phrase such as `examples with label = 1` for the examples to which a bound on loss applies.

    Args:
        risk: The bound's settings. Its optional "among" entry maps column names to required values.
    """
    return f"examples with {format_column_filter(risk['among'])}" if risk.get("among") else "examples"


def prefix_risk_name(name: str, text: str) -> str:
    """Return the message `text` with the prefix `for risk "NAME", `, or unchanged if `name` is empty.

    Args:
        name: The name of the risk (an upper bound on a loss) that the message is about.
    """
    return f'for risk "{name}", {text}' if name else text


def format_exact_percent(fraction: float) -> str:
    """Format `fraction` as a percentage with up to 12 significant digits.

    This is used for guaranteed error bounds, where rounding could state a stronger guarantee than was tested.
    """
    return f"{100 * fraction:.12g}%"


def describe_guarantee(certificate: Mapping[str, Any]) -> str:
    """Return a sentence that states a prediction rule's bounds on loss and the probability that they hold.

    If no candidate rule passed the statistical test, the sentence says that the fallback rule is used.

    Args:
        certificate: The outcome of testing the candidate rules, such as decision thresholds, against the
            bounds.
    """
    if certificate["choice"] is None:
        return "No candidate was certified, so this is the fallback."
    bounds = [
        _describe_bound(name, risk, certificate["choice"]) for name, risk in get_risks(certificate).items()
    ]
    return (
        f"With probability at least {format_exact_percent(1 - certificate['delta'])}, "
        "in the population that split "
        f'"{certificate["split"]}" was drawn from: {"; and ".join(bounds)}.'
    )


def _describe_bound(name: str, risk: Mapping[str, Any], choice: int) -> str:
    loss_description = _LOSS_DESCRIPTIONS[risk["loss"]]
    subject = f"{name} ({loss_description})" if name else loss_description
    examples = describe_risk_examples(risk) if risk.get("among") else "all examples"
    n = risk["answered"][choice] if risk["loss"] == "error" else risk["n"]
    return f"{subject} is at most {format_exact_percent(risk['alpha'])} over {examples} (n = {n:,})"
