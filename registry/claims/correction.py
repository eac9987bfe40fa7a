"""Applies Holm's multiple-testing correction to a study's claims, so that no amendment can weaken it.

The correction is computed over the claims of the first study version that had an opening. A claim that has
not changed since then keeps its adjusted p-value from that version. Any other claim has exploratory standing,
and is corrected over the original claims plus the amended ones.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from registry.claims.evidence import Evidence
from registry.claims.measurement import Measurement
from registry.model.caveats import Caveat, Reason, Remark, quote_names
from registry.model.protocol import Claim, Protocol
from registry.stats.significance import apply_holm_correction


@dataclass(frozen=True)
class VersionMeasurements:
    """The estimates and unadjusted p-values of all the claims of one study version.

    Attributes:
        evidence: The jobs and scores from which they were computed.
        by_name: Each claim's estimate and p-value, by claim name.
    """

    evidence: Evidence
    by_name: Mapping[str, Measurement]

    @property
    def definitions(self) -> dict[str, object]:
        """The study settings that determine each claim's meaning and verdict, by claim name.

        Comparing these between two study versions shows whether a claim was amended.
        """
        protocol = self.evidence.version.protocol
        return {claim.name: _build_claim_definition(protocol, claim) for claim in protocol.claim}


@dataclass(frozen=True)
class Correction:
    """The result of the multiple-testing correction for one claim.

    Attributes:
        p_adjusted: The claim's p-value, adjusted by Holm's method.
        caveats: Warnings that an amendment changed this claim or its scores, or withdrew other claims.
    """

    p_adjusted: float
    caveats: list[Caveat]


def adjust_claim_p_values(current: VersionMeasurements, first: VersionMeasurements) -> dict[str, Correction]:
    """Adjust the p-values of a study version's claims for multiple testing, by Holm's method.

    A claim whose definition, scores and p-value are the same as in `first` keeps its adjusted p-value from
    that version. Any other claim counts as amended, and is adjusted in a family of tests that consists of all
    the claims of `first` and all the amended claims.

    Args:
        current: The unadjusted p-values of the study version to adjust.
        first: The unadjusted p-values of the study's earliest version that had an opening. It may be the same
            object as `current`.

    Returns:
        For each claim name in `current`, the adjusted p-value and any warnings about amendments.
    """
    definitions, first_definitions = current.definitions, first.definitions
    reasons = {
        name: _find_evidence_changes(name, current, first)
        if definitions[name] == first_definitions.get(name)
        else [Caveat.from_facts(Reason.CLAIM_AMENDED)]
        for name in definitions
    }
    declared_p_values = [measurement.p for measurement in first.by_name.values()]
    amended_p_values = {name: current.by_name[name].p for name in definitions if reasons[name]}
    adjusted = dict(zip(first.by_name, apply_holm_correction(declared_p_values), strict=True))
    adjusted |= zip(
        amended_p_values,
        apply_holm_correction([*declared_p_values, *amended_p_values.values()])[len(declared_p_values) :],
        strict=True,
    )
    withdrawn = quote_names(
        name for name in first_definitions if first_definitions[name] != definitions.get(name)
    )
    remarks = [Caveat.from_facts(Remark.WITHDRAWN, claims=withdrawn)] if withdrawn else []
    return {name: Correction(adjusted[name], reasons[name] + remarks) for name in definitions}


def _build_claim_definition(protocol: Protocol, claim: Claim) -> object:
    """Return the settings that determine the meaning and verdict of `claim`, as a value to compare with `==`.

    Args:
        protocol: The definition of the study that declares the claim.
    """
    group = protocol.data.group if protocol.data else None
    fields = claim.model_dump() | {"split": protocol.get_claim_split(claim)}
    return fields, protocol.alpha, group, group in protocol.exact


def _find_evidence_changes(
    name: str, current: VersionMeasurements, first: VersionMeasurements
) -> list[Caveat]:
    """Check whether the scores or the p-value of the claim `name` differ between two versions of a study.

    Args:
        current: The scores and p-values of the claims in the amended study version.
        first: The scores and p-values of the claims in the earliest version that had an opening.

    Returns:
        An empty list if nothing differs. Otherwise, a list with one `Caveat`, which explains the change and
        lowers the claim's standing.
    """
    selection, first_selection = (measured.by_name[name].selection for measured in (current, first))
    is_same = (selection and selection.score_hashes) == (first_selection and first_selection.score_hashes)
    if is_same and current.by_name[name].p == first.by_name[name].p:
        return []
    if dropped := quote_names(
        job.stage for job in first.evidence.jobs.values() if job.id not in current.evidence.jobs
    ):
        return [Caveat.from_facts(Reason.JOBS_DROPPED, stages=dropped)]
    return [Caveat.from_facts(Reason.AMENDED)]
