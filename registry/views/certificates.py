"""Loading of certified risks: statistical upper bounds on the error rates of a study's decision policies."""

from registry.db.outputs.certificates import RiskRow, list_policy_risk_bounds
from registry.handle import Registry
from registry.model.version import VersionName


def load_study_risks(registry: Registry, study: VersionName) -> list[RiskRow]:
    """Return the statistical risk bounds that were certified for the policies of the study version `study`.

    A policy is a decision rule that a job recorded. One that could not be certified, and so was replaced by
    its fallback, is omitted.
    """
    with registry.db.read() as connection:
        return list_policy_risk_bounds(connection, study.study)
