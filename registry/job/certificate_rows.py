"""Converts a certificate to database rows, both when a job records it and when the audit verifies it.

A certificate is the stored result of testing candidate prediction rules against one or more risk limits.
"""

from collections.abc import Mapping
from typing import Any

from registry.formats.values import to_json_text
from registry.model.risks import MULTIPLE_RISKS_LOSS
from registry.stats.risk import count_passing_candidates


def build_certificate_row(certificate: Mapping[str, Any]) -> dict[str, Any]:
    """Return the database row that summarizes a test of candidate models against risk limits.

    A risk is an error rate that must not exceed a limit `alpha`. If several risks were tested, the row has
    the largest `alpha` and the smallest sample size `n`, so that it does not overstate the guarantee for any
    of them.

    Args:
        certificate: The settings and results of the test.
    """
    row = {key: certificate[key] for key in ("split", "delta", "passed", "choice")}
    row["candidates"] = len(certificate["order"])
    if "risks" not in certificate:
        return row | {key: certificate[key] for key in ("loss", "alpha", "n")}
    risks = certificate["risks"].values()
    alpha, n = max(risk["alpha"] for risk in risks), min(risk["n"] for risk in risks)
    return row | {"loss": MULTIPLE_RISKS_LOSS, "alpha": alpha, "n": n}


def build_risk_rows(certificate: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return a row of the table `certified_risk` for each named risk in `certificate`.

    A risk is an error rate that must not exceed a limit. Each row has that limit, and the error counts of the
    chosen model. The list is empty if the test had only a single, unnamed risk.

    Args:
        certificate: The settings and results of a test that chose among candidate models.
    """
    choice = certificate["choice"]
    return [
        {
            **{key: certificate[key] for key in ("split", "delta", "choice")},
            **{key: risk[key] for key in ("loss", "alpha", "n")},
            "risk": name,
            "among": to_json_text(f'Risk "{name}"', risk["among"]),
            "passed_alone": count_passing_candidates(risk, certificate["delta"]),
            **{
                key: risk[key][choice] if key in risk and choice is not None else None
                for key in ("harmed", "repaired", "answered")
            },
        }
        for name, risk in certificate.get("risks", {}).items()
    ]
