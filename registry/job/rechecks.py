"""Functions that the audit uses to verify each kind of job output row, by recomputing it from stored data."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, Protocol

from sqlalchemy import Table

from registry.db import schema
from registry.db.outputs.rows import OutputRow
from registry.formats.arrays import Arrays
from registry.model.risks import add_risk_sample_sizes, get_risks
from registry.stats.intervals import drop_overflowing_bounds, interval
from registry.stats.outcomes import compute_mask_metrics, compute_policy_metrics, compute_score_metrics


class RecheckData(Protocol):
    """The read access to stored data that the audit needs in order to recompute a job's output rows."""

    def load_arrays(self, sha256: str) -> Arrays:
        """Return the stored arrays with the digest `sha256`."""

    def list_rows(self, table: Table, job_id: int) -> list[OutputRow]:
        """Return the rows that a job wrote to `table`."""

    def get_context(self, job_id: int) -> dict[str, Any]:
        """Return the settings that are hashed into a job's identity, such as its data splits."""

    def get_split_size(self, sha256: str) -> int:
        """Return the number of examples in the split with the digest `sha256`."""

    def load_split(self, sha256: str) -> Arrays | None:
        """Return the columns of the data split whose hash is `sha256`, or None if its file cannot be read.

        For example, a registry that was restored from an archive may lack the file.
        """


@dataclass(frozen=True)
class Recheck:
    """The audit's procedure for verifying one kind of job output row, such as scores, by recomputing it."""

    title: str  # the name of the audit check, which several kinds may share
    verify_rows: Callable[[RecheckData, list[OutputRow]], bool]
    failure_message: str  # a format string, filled from the row's columns and the name of its `table`
    # The column, if any, that names the stored arrays behind a row. Rows that share them are checked
    # together; any other row is checked alone.
    arrays_column: str | None = None


def _matches_expected(expected: Mapping[str, Any], row: Mapping[str, Any]) -> bool:
    return all(value == row[name] or _are_close(value, row[name]) for name, value in expected.items())


def _are_close(a: object, b: object) -> bool:
    return isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-9, abs_tol=1e-12)


def _verify_mask_outcomes(evidence: RecheckData, rows: list[OutputRow], *, by_class: bool) -> bool:
    examples = evidence.load_arrays(rows[0]["arrays_sha256"])
    for scope, group in groupby(rows, lambda row: row["scope"]):
        overall, per_class = compute_mask_metrics(examples, scope)
        by_key = {(f["mask"], f.get("label")): f for f in (per_class if by_class else overall)}
        if not all(_matches_expected(by_key[row["mask"], row.get("label")], row) for row in group):
            return False
    return True


def _verify_policy_outcomes(evidence: RecheckData, rows: list[OutputRow]) -> bool:
    figures = compute_policy_metrics(evidence.load_arrays(rows[0]["arrays_sha256"]))
    return all(_matches_expected(figures, row) for row in rows)


def _verify_scores(evidence: RecheckData, rows: list[OutputRow]) -> bool:
    figures = compute_score_metrics(evidence.load_arrays(rows[0]["arrays_sha256"]))
    return all(_matches_expected(figures, row) for row in rows)


def _verify_interval(_: RecheckData, rows: list[OutputRow]) -> bool:
    (row,) = rows
    expected = interval(json.loads(row["by_seed"]).values())
    if row["low"] is None:  # Sealbook 0.2.0 stored overflowing bounds if the database accepted them
        expected = drop_overflowing_bounds(expected)
    return _matches_expected(vars(expected), row | {"mean": row["estimate"]})


def _list_rows_for_policy(evidence: RecheckData, table: Table, row: OutputRow) -> list[OutputRow]:
    rows = evidence.list_rows(table, row["job_id"])
    return [
        candidate
        for candidate in rows
        if all(candidate[key] == row[key] for key in ("name", "arm", "seed", "endpoint"))
    ]


def _verify_certificate(evidence: RecheckData, rows: list[OutputRow]) -> bool:
    # SciPy is slow to import, and few studies have certificates.
    from registry.job.certificate_rows import build_certificate_row
    from registry.stats.risk import choose_passing_candidate

    (row,) = rows
    (policy,) = _list_rows_for_policy(evidence, schema.policy, row)
    spec = json.loads(policy["spec"])
    certificate = spec.pop("certificate")
    passed, choice = choose_passing_candidate(certificate)
    chosen = certificate["fallback"] if choice is None else certificate["order"][choice]
    risk_names = sorted(
        risk_row["risk"] for risk_row in _list_rows_for_policy(evidence, schema.certified_risk, row)
    )
    return (
        spec == chosen
        and (passed, choice) == (row["passed"], row["choice"])
        and _matches_expected(build_certificate_row(certificate), row)
        and risk_names == sorted(certificate.get("risks", ()))
        and _certificate_matches_stage(evidence, row["job_id"], certificate)
    )


def _certificate_matches_stage(evidence: RecheckData, job_id: int, certificate: Mapping[str, Any]) -> bool:
    """Return whether a stored result of `Job.certify` used the settings that the job's stage declared.

    `Job.certify` tests whether error rates, called risks, are within limits. The stored test must have the
    declared risks, limits and data split. The sample size of each risk must equal the number of examples in
    that split to which the risk applies.

    Args:
        evidence: Read access to the settings and data splits of the job `job_id`.
        certificate: The stored settings and results of the test.
    """
    context = evidence.get_context(job_id)
    declaration = context["certifies"]
    split_digest = context["splits"][declaration["split"]]
    n = evidence.get_split_size(split_digest)
    expected = add_risk_sample_sizes(declaration, n, partial(evidence.load_split, split_digest))
    risks = get_risks(certificate)
    return (
        _matches_expected({"split": declaration["split"], "delta": declaration["delta"], "n": n}, certificate)
        and risks.keys() == expected.keys()
        and all(_matches_expected(expected[name], terms) and terms["n"] <= n for name, terms in risks.items())
    )


def _verify_certified_risk(evidence: RecheckData, rows: list[OutputRow]) -> bool:
    from registry.job.certificate_rows import build_risk_rows

    (row,) = rows
    (policy,) = _list_rows_for_policy(evidence, schema.policy, row)
    by_name = {
        risk_row["risk"]: risk_row for risk_row in build_risk_rows(json.loads(policy["spec"])["certificate"])
    }
    # `_verify_certificate` checks the policy's counts against its choice and its terms.
    return len(_list_rows_for_policy(evidence, schema.certificate, row)) == 1 and _matches_expected(
        by_name[row["risk"]], row
    )


def _build_outcome_verifier(verify_rows: Callable[[RecheckData, list[OutputRow]], bool]) -> Recheck:
    failure_message = "a {table} of job {job_id} does not follow from its per-example arrays"
    return Recheck("Outcomes", verify_rows, failure_message, arrays_column="arrays_sha256")


MASK_OUTCOMES = _build_outcome_verifier(partial(_verify_mask_outcomes, by_class=False))
CLASS_OUTCOMES = _build_outcome_verifier(partial(_verify_mask_outcomes, by_class=True))
POLICY_OUTCOMES = _build_outcome_verifier(_verify_policy_outcomes)
SCORES = Recheck(
    "Scores",
    _verify_scores,
    'the score "{name}" of job {job_id} does not follow from its values',
    "arrays_sha256",
)
INTERVALS = Recheck(
    "Intervals", _verify_interval, 'result {id} ("{name}") does not follow from its values by seed'
)
CERTIFICATES = Recheck(
    "Certificates",
    _verify_certificate,
    'the certificate of "{name}" (job {job_id}) does not follow from its counts, its terms and its split',
)
CERTIFIED_RISKS = Recheck(
    "Certificates",
    _verify_certified_risk,
    'risk "{risk}" of "{name}" (job {job_id}) does not follow from its certificate',
)
