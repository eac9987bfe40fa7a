"""The audit check that recomputes each stored verdict from the stored per-example scores."""

import json
import math
from collections.abc import Collection
from functools import partial

from sqlalchemy import Connection

from registry.claims import verdicts
from registry.claims.evidence import load_evidence
from registry.db.seal.claims import (
    ComputedClaim,
    VerdictEvent,
    get_declared_claims,
    list_computed_claims,
    list_verdict_events,
)
from registry.errors import CheckError
from registry.integrity.checks import Check, Problem, passes_check
from registry.model.caveats import SEPARATOR, parse_caveats
from registry.store.store import Store
from registry.studies import versions

_TEXT_FIELDS = ("caveats", "reasons", "remarks", "note")  # a later release may word these differently


def check_claims(connection: Connection, store: Store, version_ids: Collection[int]) -> Check:
    """Verify the stored claims and verdicts of the study versions `version_ids`.

    The claims must equal those in each version's definition, and each verdict must equal the one recomputed
    from the per-example scores in `store`. The returned `Check` lists the mismatches.
    """
    check = Check("Claims", "verdicts recomputed")
    declared = get_declared_claims(connection, version_ids)
    for version_id in version_ids:
        if not passes_check(
            partial(_claims_match_protocol, connection, version_id, declared.get(version_id, []))
        ):
            description = f"the claims of version {version_id} are not those of its protocol"
            check.problems.append(Problem(description, versions=frozenset([version_id])))
    for computation in list_verdict_events(connection, version_ids):
        if not passes_check(partial(_recheck_verdicts, connection, store, computation, check)):
            description = f"the verdicts of event {computation.event} cannot be recomputed from the scores"
            check.problems.append(Problem(description, events=frozenset([computation.event])))
    return check


def _claims_match_protocol(connection: Connection, version_id: int, rows: list[tuple[str, str]]) -> bool:
    return rows == [
        (claim.name, claim.says) for claim in versions.load_version_protocol(connection, version_id).claim
    ]


def _recheck_verdicts(connection: Connection, store: Store, computation: VerdictEvent, check: Check) -> bool:
    evidence = load_evidence(
        connection, versions.load_version(connection, computation.version_id), computation.as_of
    )
    if evidence is None or computation.as_of >= computation.event:
        return False
    try:
        recomputed = verdicts.compute_verdicts(
            store,
            evidence,
            verdicts.load_first_opened_version_scores(connection, evidence, computation.as_of),
        )
    except CheckError:  # the file check reports the damaged files
        check.skipped = "those that rest on a file that is missing or left out"
        return True
    for expected, stored in zip(recomputed, list_computed_claims(connection, computation.event), strict=True):
        check.count += 1
        if not _verdicts_match(expected, stored):
            claim = f'the claim "{expected.result.name}" of {evidence.version.label}'
            description = f"{claim} does not follow from its scores"
            check.problems.append(Problem(description, events=frozenset([computation.event])))
    return True


def _verdicts_match(expected: ComputedClaim, stored: ComputedClaim) -> bool:
    caveats = parse_caveats(stored.result.caveats)
    texts = [
        SEPARATOR.join(caveat.text for caveat in caveats if caveat.is_reason is is_reason) or None
        for is_reason in (True, False)
    ]
    figures = [_extract_comparable_fields(verdict) for verdict in (expected, stored)]
    return (
        expected.inputs == stored.inputs
        and [(caveat.kind, caveat.facts) for caveat in parse_caveats(expected.result.caveats)]
        == [(caveat.kind, caveat.facts) for caveat in caveats]
        and texts == [stored.result.reasons, stored.result.remarks]
        and (expected.result.note is None) == (stored.result.note is None)
        and figures[0].keys() == figures[1].keys()
        and all(_values_match(value, figures[1][name]) for name, value in figures[0].items())
    )


def _extract_comparable_fields(verdict: ComputedClaim) -> dict[str, object]:
    cells = {name: value for name, value in vars(verdict.result).items() if name not in _TEXT_FIELDS}
    by_seed = json.loads(cells.pop("by_seed"))
    return cells | {f"seed {seed}": value for seed, value in by_seed.items()}


def _values_match(a: object, b: object) -> bool:
    """Return whether `a` equals `b`, with a tolerance for floats.

    Floating-point results vary between machines and SciPy versions.
    """
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-12)
    return a == b
