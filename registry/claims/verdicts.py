"""Computes and records the verdicts of a study version. The audit recomputes them with this code too."""

from collections.abc import Iterator
from dataclasses import replace

from sqlalchemy import Connection

from registry.claims.correction import Correction, VersionMeasurements, adjust_claim_p_values
from registry.claims.evidence import Evidence, is_admitted_and_finished, load_evidence
from registry.claims.measurement import Measurement, estimate_claim_power, measure_claim
from registry.db import ledger
from registry.db.outputs.results import get_next_result_id
from registry.db.seal.claims import (
    ClaimResult,
    ComputedClaim,
    get_declared_claims,
    get_verdict_cutoff_event,
    list_opened_version_ids,
    record_claim_results,
)
from registry.db.studies.versions import list_version_ids
from registry.formats.hashing import to_canonical_json
from registry.handle import Registry
from registry.model.caveats import SEPARATOR, Caveat, Remark, quote_names, serialize_caveats
from registry.model.protocol import Claim
from registry.model.states import Standing, Verdict
from registry.stats.estimates import WIDENED_REMARK, Estimate
from registry.stats.significance import decide_verdict
from registry.store.store import Store
from registry.studies import versions


def update_verdicts(registry: Registry, study: str) -> None:
    """Compute and record verdicts for each version of `study` whose jobs or standing have changed.

    Earlier versions are checked as well as the current one, because the process that ran an earlier version
    may have been stopped before it recorded the verdicts.
    """
    claims_by_version = registry.db.read_with_retry(
        lambda connection: get_declared_claims(connection, list_version_ids(connection, study))
    )
    for version_id in claims_by_version:
        # Computing can take seconds, so it is done outside the write lock.
        with registry.db.read() as connection:
            as_of = ledger.get_ledger_head(connection).id
            evidence = load_evidence(connection, versions.load_version(connection, version_id), as_of)
            if evidence is None or evidence.newest_event <= get_verdict_cutoff_event(connection, version_id):
                continue
            first = load_first_opened_version_scores(connection, evidence, as_of)
        verdicts = compute_verdicts(registry.store, evidence, first)
        with registry.db.write() as connection:
            if evidence.newest_event > get_verdict_cutoff_event(connection, version_id):
                subject = evidence.version.label
                record_claim_results(
                    connection, subject, version_id, as_of, get_next_result_id(connection), verdicts
                )


def load_first_opened_version_scores(connection: Connection, evidence: Evidence, as_of: int) -> Evidence:
    """Load the jobs and scores of a study's first version that had an opening.

    Args:
        evidence: The jobs and scores of some version of that study. It is returned unchanged if it comes from
            a rehearsal, or if no earlier version had an opening.
        as_of: The ID of the last ledger event to take into account.
    """
    version = evidence.version
    first_id = min([version.id, *list_opened_version_ids(connection, version.study, as_of)])
    if evidence.stand_ins or first_id == version.id:
        return evidence
    return load_evidence(connection, versions.load_version(connection, first_id), as_of) or evidence


def compute_verdicts(store: Store, evidence: Evidence, first: Evidence) -> list[ComputedClaim]:
    """Compute the verdict of each claim of a study version from its per-example scores in `store`.

    Args:
        evidence: The study version, with its jobs and the rows that identify their scores.
        first: The jobs and score rows of the study's earliest version that had an opening. The
            multiple-testing correction is computed over that version's claims.
    """
    current = _estimate_claim_effects(store, evidence)
    corrections = adjust_claim_p_values(
        current, current if first is evidence else _estimate_claim_effects(store, first)
    )
    return [
        _compute_verdict(store, evidence, claim, current.by_name[claim.name], corrections[claim.name])
        for claim in evidence.version.protocol.claim
    ]


def _estimate_claim_effects(store: Store, evidence: Evidence) -> VersionMeasurements:
    return VersionMeasurements(
        evidence, {c.name: measure_claim(store, evidence, c) for c in evidence.version.protocol.claim}
    )


def _compute_verdict(
    store: Store, evidence: Evidence, claim: Claim, measurement: Measurement, correction: Correction
) -> ComputedClaim:
    protocol = evidence.version.protocol
    # An incomplete claim's input jobs are unknown, so every admitted job counts.
    job_ids = measurement.job_ids or [
        job.id for job in evidence.list_admitted_jobs(protocol.get_claim_split(claim))
    ]
    inputs = [job_id for job_id in job_ids if is_admitted_and_finished(evidence.jobs[job_id])]
    job_caveats = (caveat for job_id in job_ids for caveat in evidence.caveats.get(job_id, ()))
    all_caveats = [*job_caveats, *correction.caveats, *_list_remarks(evidence, claim, measurement)]
    caveats = sorted(dict.fromkeys(all_caveats), key=lambda caveat: not caveat.is_reason)
    reasons, remarks = (
        SEPARATOR.join(c.text for c in caveats if c.is_reason is is_reason) for is_reason in (True, False)
    )
    held_out_standing = Standing.EXPLORATORY if reasons else Standing.CONFIRMATORY
    result = ClaimResult(
        name=claim.name,
        job_id=max(inputs or job_ids),
        rehearsed=bool(evidence.stand_ins),
        alpha=protocol.alpha,
        verdict=Verdict.INCOMPLETE,
        standing=Standing.DEVELOPMENT if evidence.stand_ins else held_out_standing,
        caveats=serialize_caveats(caveats),
        reasons=reasons or None,
        remarks=remarks or None,
        note=measurement.incomplete_reason,
    )
    if measurement.estimate:
        result = _add_estimate(result, claim, measurement, correction.p_adjusted)
        if evidence.stand_ins and measurement.estimate.has_width:
            power = estimate_claim_power(store, evidence, claim, measurement.estimate)
            result = replace(
                result,
                detectable=power.effect,
                with_more_seeds=power.with_twice_the_seeds,
                with_more_examples=power.with_twice_the_examples,
            )
    return ComputedClaim(result, inputs)


def _add_estimate(
    result: ClaimResult, claim: Claim, measurement: Measurement, p_adjusted: float
) -> ClaimResult:
    claim_estimate, selection = measurement.estimate, measurement.selection
    assert claim_estimate, "only a claim that was computed gets here"
    assert selection
    low, high = claim_estimate.compute_interval(result.alpha)
    by_seed = {
        str(seed): value
        for seed, value in zip(selection.seeds, claim_estimate.by_seed, strict=True)
        if seed is not None
    }
    return replace(
        result,
        verdict=Verdict(
            decide_verdict(claim_estimate.value, claim.expect, claim.margin, p_adjusted, result.alpha)
        ),
        note=_build_verdict_note(claim, claim_estimate, result.alpha),
        estimate=claim_estimate.value,
        low=low,
        high=high,
        p=measurement.p,
        p_adjusted=p_adjusted,
        seeds=claim_estimate.seeds,
        examples=claim_estimate.examples,
        n_groups=claim_estimate.groups,
        interval_over=claim_estimate.interval_over,
        by_seed=to_canonical_json(by_seed),
    )


def _build_verdict_note(claim: Claim, claim_estimate: Estimate, alpha: float) -> str | None:
    low, high = claim_estimate.compute_interval(alpha)
    if not claim_estimate.has_width:
        return "the scores do not vary, so they give no verdict"
    if claim.expect == "equivalent" and (low > claim.margin or high < -claim.margin):
        return "the whole interval lies outside the margin"
    return WIDENED_REMARK if claim_estimate.is_interval_widened else None


def _list_remarks(evidence: Evidence, claim: Claim, measurement: Measurement) -> Iterator[Caveat]:
    if claim_estimate := measurement.estimate:
        arms = zip(claim.arms, measurement.selection.arms if measurement.selection else (), strict=True)
        if claim_estimate.seeds == 1:
            yield Caveat.from_facts(Remark.ONE_SEED)
        yield from (
            Caveat.from_facts(Remark.ONE_RUN, arm=str(arm))
            for arm, by_seed in arms
            if len(by_seed) < claim_estimate.seeds
        )
        if claim_estimate.is_margin_out_of_range(claim.margin):
            yield Caveat.from_facts(Remark.FOREGONE, margin=f"{claim.margin:g}")
        if claim_estimate.has_small_class:
            yield Caveat.from_facts(Remark.SMALL_CLASS, n=claim_estimate.rarer_class_size or 0)
        if claim_estimate.has_dominant_group:
            yield Caveat.from_facts(
                Remark.DOMINANT_GROUP, percent=round(100 * claim_estimate.largest_group_share)
            )
    if stages := quote_names(
        job.stage for job in evidence.jobs.values() if not is_admitted_and_finished(job)
    ):
        yield Caveat.from_facts(Remark.UNFINISHED, stages=stages)
