"""The stage that scores predictors of the loss increase from deleting a branch (hypothesis H3).

The scores are computed in float64. They are computed again from backpropagation in lower precisions, to show
the rounding errors of those precisions.
"""

import numpy as np

from analyses.layerdrop.direction import (
    compare_dot_and_norm_products,
    compute_correlation_gap_fraction,
    compute_mean_derivative_norm,
    compute_relative_error,
    score_predictors,
)
from analyses.layerdrop.logits import centre_logits, compute_cross_entropy_slope, compute_stable_cross_entropy
from analyses.layerdrop.stages.findings import ResultCollector
from analyses.layerdrop.stages.states import State, list_trained_states
from analyses.layerdrop.values import Floats, Ints, compute_ratio
from sealbook import Arrays, Job

PRECISIONS = ("float64", "float32", "tf32")
DIRECTIONS = ("deletion", "gaussian")


def measure(job: Job) -> None:
    """Record how well the gradient, and other predictors, estimate the loss increase from deleting a branch.

    The inputs are the arrays that the stage `probe` saved for a sample of images, in each of `PRECISIONS`.
    """
    source, findings = job.input("probe"), ResultCollector(job)
    probe = source.load("probe")
    for state in list_trained_states(job):
        measured = {precision: source.load(f"{state.name}/{precision}") for precision in PRECISIONS}
        for precision, arrays in measured.items():
            _add_predictor_scores(findings, state, precision, arrays, probe["labels"])
        _add_gradient_predictor_scores(findings, state, measured["float64"], probe["labels"])
        _add_logit_derivative_norms(findings, state, measured, probe["steps"].tolist())
        saturated = (
            compute_stable_cross_entropy(measured["float64"]["full"], probe["labels"])
            < np.finfo(np.float32).eps
        )
        findings.add_value(state, "probe_saturated", int(saturated.sum()))
    findings.write_primary_result(
        "h3_direction", "predictor_gradient_minus_norm", "positive", precision="float64", images="all"
    )
    findings.write_results({"predictor_gradient_minus_norm": "positive", "direction_beyond_size": "positive"})


def _compute_loss_increase_and_slope(arrays: Arrays, labels: Ints) -> tuple[Floats, Floats]:
    damage = compute_stable_cross_entropy(arrays["skipped"], labels) - compute_stable_cross_entropy(
        arrays["full"], labels
    )
    return damage, compute_cross_entropy_slope(arrays["full"], labels, arrays["exact"][:, 0])


def _add_predictor_scores(
    findings: ResultCollector, state: State, precision: str, arrays: Arrays, labels: Ints
) -> None:
    full = arrays["full"]
    damage, exact = _compute_loss_increase_and_slope(arrays, labels)
    gradient = exact if precision == "float64" else arrays["autograd"].astype(np.float64)
    for images, selected in (
        ("all", np.ones(len(labels), bool)),
        ("correct", full.argmax(axis=-1) == labels),
    ):
        prediction = score_predictors(
            damage[:, selected],
            gradient=gradient[:, selected],
            norm=arrays["norm"][:, selected],
            angle=arrays["angle"][:, selected],
        )
        findings.add_fields(state, "predictor", prediction, precision=precision, images=images)


def _add_gradient_predictor_scores(
    findings: ResultCollector, state: State, arrays: Arrays, labels: Ints
) -> None:
    if "steepest" not in arrays:  # a study from an earlier release keeps that release's probe
        return
    damage, slope = _compute_loss_increase_and_slope(arrays, labels)
    signed = compare_dot_and_norm_products(damage, slope=slope, size=arrays["steepest"])
    magnitudes = compare_dot_and_norm_products(np.abs(damage), slope=np.abs(slope), size=arrays["steepest"])
    findings.add_fields(state, "direction", signed, on="signed")
    findings.add_fields(state, "direction", magnitudes, on="magnitudes")
    gap = score_predictors(
        damage, gradient=slope, norm=arrays["norm"], angle=arrays["angle"]
    ).gradient_minus_norm
    findings.add_value(
        state, "direction_share_of_gap", compute_correlation_gap_fraction(signed.beyond_size, gap)
    )


def _add_logit_derivative_norms(
    findings: ResultCollector, state: State, measured: dict[str, Arrays], steps: list[float]
) -> None:
    exact = centre_logits(measured["float64"]["exact"]).swapaxes(0, 1)  # [direction, branch, image, class]
    sizes = [compute_mean_derivative_norm(response) for response in exact]
    findings.add_value(
        state, "response_ratio", compute_ratio(sizes[0], sizes[1], "the logits do not respond")
    )
    for index, direction in enumerate(DIRECTIONS):
        findings.add_value(state, "response_size", sizes[index], direction=direction)
        for precision, arrays in measured.items():
            labels = {"direction": direction, "precision": precision}
            by_step = dict(
                zip(steps, centre_logits(arrays["differences"][:, index]).swapaxes(0, 1), strict=True)
            )
            disagreement = compute_relative_error(by_step[min(steps)], by_step[max(steps)])
            findings.add_value(state, "difference_disagreement", disagreement, **labels)
            for step, response in by_step.items():
                findings.add_value(
                    state, "difference_size", compute_mean_derivative_norm(response), **labels, step=step
                )
                findings.add_value(
                    state,
                    "difference_error",
                    compute_relative_error(response, exact[index]),
                    **labels,
                    step=step,
                )
