"""Implements `Job.certify`, which tests candidate prediction rules against a risk limit.

It also checks that no upstream job was fitted to the examples on which the rules are tested.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection

from registry.db.outputs.rows import find_first_job_with_rows, list_input_reads
from registry.db.studies.jobs import list_upstream_dependencies
from registry.db.studies.versions import get_version_splits
from registry.errors import InputError, RefusedError, suggest_name
from registry.formats.arrays import decode_arrays
from registry.job import kinds
from registry.job.certificate_rows import build_certificate_row, build_risk_rows
from registry.job.running import RunningJob
from registry.model.risks import (
    UNNAMED_RISK,
    add_risk_sample_sizes,
    describe_risk_examples,
    format_column_filter,
    get_risks,
    prefix_risk_name,
)
from registry.splits.overlap.comparison import create_split_comparer
from registry.stats import risk
from registry.studies import versions

Counts = Sequence[int] | Mapping[str, Sequence[int]]  # for each candidate; with named risks, by risk

_COUNTS_BY_LOSS = {"harm": ["harmed"], "net": ["harmed", "repaired"], "error": ["answered", "harmed"]}


def issue_certificate(
    job_state: RunningJob,
    plan: Any,
    counts: Mapping[str, Counts | None],
    costs: Sequence[float] | None,
) -> tuple[dict[str, Any], dict[str, Any], list[dict[str, Any]]]:
    """Test candidate prediction rules against a risk limit, and choose the cheapest one that passes.

    The limit and the data split come from the `certifies` setting of the running job's stage. If no candidate
    passes, the fallback rule is chosen.

    Args:
        plan: The rules, as `{"candidates": [rule, ...], "fallback": rule}`.
        counts: Each candidate's error counts: the arguments `harmed`, `repaired` and `answered` of
            `Job.certify`, by name.
        costs: The cost of each candidate. With None, later candidates are cheaper.

    Returns:
        The chosen rule, with the test's details under the key "certificate"; the database row that summarizes
        the test; and a database row for each named risk.

    Raises:
        InputError: The stage declares no `certifies`, or `plan`, `counts` or `costs` is malformed.
        RefusedError: An upstream job used the examples of the tested split.
    """
    if (declaration := job_state.context.get("certifies")) is None:
        raise InputError(
            f'Stage "{job_state.order.stage}" must declare what it certifies, such as '
            'certifies = { split = "calibration", alpha = 0.01, delta = 0.05 }.'
        )
    candidates = plan.get("candidates") if isinstance(plan, dict) else None
    if not isinstance(candidates, list) or not all(
        isinstance(c, dict) for c in [*candidates, plan.get("fallback")]
    ):
        raise InputError('The order must be a policy {"candidates": [spec, ...], "fallback": spec}.')
    counts_by_risk = _group_counts_by_risk(
        declaration, {key: value for key, value in counts.items() if value is not None}
    )
    candidate_costs = (
        [-float(i) for i in range(len(candidates))] if costs is None else [float(cost) for cost in costs]
    )
    per_candidate_lists = [
        candidate_costs,
        *(values for risk_counts in counts_by_risk.values() for values in risk_counts.values()),
    ]
    if any(len(values) != len(candidates) for values in per_candidate_lists):
        raise InputError(f"Give one count and one cost for each of the {len(candidates)} candidates.")

    n = job_state.registry.db.read_with_retry(
        lambda connection: _require_unused_examples(connection, job_state, declaration)
    )
    split_digest = job_state.context["splits"][declaration["split"]]
    terms = add_risk_sample_sizes(
        declaration, n, lambda: decode_arrays(job_state.registry.store.get_buffer(split_digest))
    )
    risks = {name: terms[name] | risk_counts for name, risk_counts in counts_by_risk.items()}
    for name, risk_terms in risks.items():
        _require_counts_within_size(name, risk_terms, declaration["split"])
    certificate = {"split": declaration["split"], "delta": declaration["delta"], "n": n}
    certificate |= {"risks": risks} if "risks" in declaration else risks[UNNAMED_RISK]
    certificate |= {"order": candidates, "fallback": plan["fallback"], "costs": candidate_costs}
    passed, choice = risk.choose_passing_candidate(certificate)
    certificate |= {"passed": passed, "choice": choice}
    spec = (plan["fallback"] if choice is None else candidates[choice]) | {"certificate": certificate}
    note = (
        None
        if choice is not None
        else f"fell back: {_explain_failed_risk_tests(risks, declaration['delta'])}"
    )
    return spec, build_certificate_row(certificate) | {"note": note}, build_risk_rows(certificate)


def _group_counts_by_risk(
    declaration: Mapping[str, Any], counts: Mapping[str, Counts]
) -> dict[str, dict[str, list[Any]]]:
    """Validate the counts passed to `Job.certify`, and return them as `{risk_name: {argument: counts}}`.

    Args:
        declaration: The stage's `certifies` setting, which names the risks (error rates) to test and the loss
            that defines each one.
        counts: The arguments "harmed", "repaired" and "answered" of `Job.certify`, by name. Each is a list
            with one count for each candidate model, or a dict of such lists by risk name.

    Raises:
        InputError: `counts` lacks a list that `declaration` requires, or has an unexpected key or type.
    """
    risks = get_risks(declaration)
    counts_by_risk: dict[str, dict[str, list[Any]]] = {name: {} for name in risks}
    for key, values in counts.items():
        if "risks" in declaration and not isinstance(values, Mapping):
            example = ", ".join(f'"{name}": [...]' for name in risks)
            raise InputError(f"This stage certifies named risks, so give {key}={{{example}}}.")
        if "risks" not in declaration and isinstance(values, Mapping):
            raise InputError(f'"certifies" names no risks, so give {key} as one list of counts.')
        for name, risk_counts in values.items() if isinstance(values, Mapping) else [(UNNAMED_RISK, values)]:
            if name not in risks:
                raise InputError(
                    f'{key} has "{name}", which is no risk of this stage. {suggest_name(str(name), risks)}'
                )
            if name and key not in _COUNTS_BY_LOSS[risks[name]["loss"]]:
                raise InputError(
                    f'Risk "{name}" has the loss "{risks[name]["loss"]}", which does not use {key}.'
                )
            if not isinstance(risk_counts, Iterable):
                raise InputError(
                    f"Give {key} a list{f' for {name}' if name else ''}, with a count for each candidate."
                )
            counts_by_risk[name][key] = [
                value.item() if hasattr(value, "item") else value for value in risk_counts
            ]
    for name, terms in risks.items():
        if not counts_by_risk[name].keys() >= set(required_counts := _COUNTS_BY_LOSS[terms["loss"]]):
            risk_phrase = f' of risk "{name}"' if name else ""
            suggestion = f' Add "{name}": [...] to {" and to ".join(required_counts)}.' if name else ""
            raise InputError(
                f'The loss "{terms["loss"]}"{risk_phrase} needs the counts '
                f"{' and '.join(required_counts)}.{suggestion}"
            )
    return counts_by_risk


def _require_counts_within_size(name: str, terms: Mapping[str, Any], split: str) -> None:
    """Raise `InputError` if a count passed to `Job.certify` exceeds the number of examples being tested.

    Args:
        name: The name of the risk (the error rate) being tested, for the error message.
        terms: The number of tested examples under "n", and lists with one count for each candidate model
            under "answered", "harmed" and "repaired".
        split: The name of the data split, for the error message.
    """
    for key in ("answered", "harmed", "repaired"):
        if any(isinstance(count, int) and count > terms["n"] for count in terms.get(key, ())):
            risk_phrase = f' for risk "{name}"' if name else ""
            class_phrase = f" with {format_column_filter(terms['among'])}" if terms.get("among") else ""
            raise InputError(
                f"More examples are {key}{risk_phrase} than the {terms['n']}{class_phrase} "
                f'in split "{split}".'
            )


def _explain_failed_risk_tests(risks: Mapping[str, Mapping[str, Any]], delta: float) -> str:
    """Return a message that explains why no candidate model passed the risk tests.

    Testing stops at the first candidate that fails, so the message covers each risk that the first one
    failed.

    Args:
        risks: The limit, sample size and error counts of each risk, by name.
        delta: The acceptable error probability of a test.
    """
    failed_risks = {
        name: terms for name, terms in risks.items() if not risk.count_passing_candidates(terms, delta)
    }
    return ". Also, ".join(
        prefix_risk_name(name, _explain_risk_failure(terms, delta)) for name, terms in failed_risks.items()
    )


def _explain_risk_failure(terms: Mapping[str, Any], delta: float) -> str:
    n, examples = terms["n"], describe_risk_examples(terms)
    if shortfall := risk.describe_insufficient_sample_size({**terms, "delta": delta}, n, examples):
        return shortfall
    if not terms["harmed"]:
        return "there was no candidate"
    harmed, size = terms["harmed"][0], terms["answered"][0] if terms["loss"] == "error" else n
    required_answers = risk.examples_needed(terms["alpha"], delta, harmed, net=terms["loss"] == "net")
    if not size:
        return "the first candidate answered no example"
    # A rule that answers only some of the examples needs that many more of them.
    required_size = math.ceil(required_answers * n / size)
    condition = " and no more wrong" if terms.get("among") else " with no more"
    return (
        f"the first candidate got {harmed} of {size:,} wrong; "
        f"{required_size:,} {examples}{condition} would do"
    )


def _require_unused_examples(
    connection: Connection, job_state: RunningJob, declaration: Mapping[str, Any]
) -> int:
    """Check that no upstream job was fitted to the split that `Job.certify` tests on, and return its size.

    The check covers each upstream job that read any example of the split, or depends on a job that did. The
    stage of such a job must be listed in `declaration["measured_by"]`. The job must also have recorded no
    checkpoint and no policy (a choice, such as a threshold). The order in which candidate models are tested
    is stored as a policy, so that order cannot depend on the split either.

    Args:
        declaration: The `certifies` setting of the running job's stage. "split" names the data split, and
            "measured_by" lists the stages that may read it to compute measurements.

    Raises:
        RefusedError: An upstream job violates these conditions.
    """
    splits = get_version_splits(connection, job_state.order.version_id)
    split, comparer = splits[declaration["split"]], create_split_comparer(job_state.registry.store)
    links = list_upstream_dependencies(connection, [job_state.job_id])
    exact = versions.load_version(connection, job_state.order.version_id).protocol.exact
    stages = {link.input_id: link.stage for link in links}
    inputs = defaultdict(list)
    for link in links:
        inputs[link.job_id].append(link.input_id)
    causes_by_job = {}
    for read in list_input_reads(connection, stages):
        if read.input_id is None and (
            overlap_count := len(comparer.match_examples(split, splits[read.name], exact))
        ):
            causes_by_job[read.job_id] = (
                f'stage "{stages[read.job_id]}" read {overlap_count:,} of them in split "{read.name}"'
            )
    for job_id in sorted(stages):  # a job's ID is higher than those of its inputs
        if cause := next((causes_by_job[i] for i in inputs[job_id] if i in causes_by_job), None):
            causes_by_job.setdefault(job_id, cause)

    def build_example_reuse_error(cause: str, use: str) -> RefusedError:
        return RefusedError(
            f'the examples of split "{split.name}" were used before, so they cannot certify: {cause}, '
            f"{use}.\nCertify on a split that nothing else reads, and list in measured_by the stages that "
            "only measure it."
        )

    for kind, use in (
        (kinds.CHECKPOINT, "train a model or select its checkpoint"),
        (kinds.POLICY, "fit or order policies"),
    ):
        if (first_job_id := find_first_job_with_rows(connection, kind.table, causes_by_job)) is not None:
            raise build_example_reuse_error(
                causes_by_job[first_job_id], f'and stage "{stages[first_job_id]}" went on to {use}'
            )
    for job_id, cause in causes_by_job.items():
        if stages[job_id] not in declaration["measured_by"]:
            raise build_example_reuse_error(cause, f'and stage "{stages[job_id]}" is not in measured_by')
    return split.n
