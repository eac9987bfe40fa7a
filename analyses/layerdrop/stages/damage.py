"""The stage that measures how deleting branches changes test accuracy and loss (hypothesis H1)."""

from dataclasses import asdict, fields

import numpy as np

from analyses.layerdrop.damage import (
    Damage,
    categorise_by_resilience,
    compute_ablation_metrics,
    compute_pair_ablation_loss_increase,
    select_examples_by_resilience,
)
from analyses.layerdrop.masks import BRANCHES, FULL, MASKS, PANEL, list_masks_by_branch_count
from analyses.layerdrop.stages.findings import ResultCollector
from analyses.layerdrop.stages.states import list_trained_states, read_sweep
from sealbook import Job


def measure(job: Job) -> None:
    """Record how deleting residual branches changes each checkpoint's test accuracy and loss.

    The results are broken down by branch mask, by number of branches kept, and by digit. The indices of
    example images for the report are saved as the artifact `illustrations`.
    """
    source, findings, illustration_rows = job.input("test_sweep"), ResultCollector(job), []
    for state in list_trained_states(job):
        sweep = read_sweep(source, "test", state)
        job.scores(
            "test", {"panel_excess_ce": compute_pair_ablation_loss_increase(sweep)}, **state.identifiers
        )
        full = compute_ablation_metrics(sweep, [FULL])
        findings.add_value(state, "full_accuracy", full.accuracy)
        findings.add_value(state, "full_ce", full.ce)
        findings.add_fields(state, "panel", compute_ablation_metrics(sweep, PANEL))
        findings.add_fields(state, "any_deletion", compute_ablation_metrics(sweep, MASKS[:-1]))
        for mask in MASKS[:-1]:
            findings.add_fields(state, "mask", compute_ablation_metrics(sweep, [mask]), mask=mask)
        for count in range(BRANCHES):
            findings.add_fields(
                state, "depth", compute_ablation_metrics(sweep, list_masks_by_branch_count(count)), kept=count
            )
        for digit in np.unique(sweep.labels).tolist():
            findings.add_fields(
                state, "digit", compute_ablation_metrics(sweep.select_class(digit), PANEL), digit=digit
            )
        for kind, images in categorise_by_resilience(sweep).items():
            findings.add_value(state, "images_by_resilience", int(images.sum()), kind=kind)
        illustration_rows += [
            state.identifiers | asdict(illustration) for illustration in select_examples_by_resilience(sweep)
        ]

    findings.write_primary_result("h1_damage", "panel_excess_ce", "negative", contrast=True)
    findings.write_results()
    findings.write_differences_from_control("full_accuracy")
    for field in fields(Damage):
        findings.write_differences_from_control(
            f"panel_{field.name}", "negative" if field.name == "excess_ce" else None
        )
    if illustration_rows:
        job.save(
            "illustrations",
            {column: np.array([row[column] for row in illustration_rows]) for column in illustration_rows[0]},
        )
