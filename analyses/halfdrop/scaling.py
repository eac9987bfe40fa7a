"""Temperature scaling of each run. The stage `order` fits the temperatures, and `compare` applies them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from analyses.halfdrop.calibration import (
    MAX_TEMPERATURE,
    MIN_TEMPERATURE,
    Labels,
    Logits,
    ReliabilityBins,
    bin_by_confidence,
    compute_brier_score,
    compute_log_probabilities,
    compute_mean_cross_entropy,
    fit_temperature,
)
from analyses.halfdrop.outcomes import SeedOutcomes
from analyses.halfdrop.subsets import BASELINE, ENDPOINTS, SUBSETS, format_arm_name
from sealbook import Arrays, Job

SCALINGS = ("before", "after")


@dataclass(frozen=True)
class CalibrationMetrics:
    """A run's cross-entropy, Brier score and reliability bins at one temperature."""

    ce: float
    brier: float
    bins: ReliabilityBins

    @classmethod
    def from_logits(cls, logits: Logits, labels: Labels, temperature: float) -> "CalibrationMetrics":
        """Compute the metrics of `logits` / `temperature` against `labels`."""
        log_probs = compute_log_probabilities(logits, temperature)
        probabilities = np.exp(log_probs)
        return cls(
            compute_mean_cross_entropy(log_probs, labels),
            compute_brier_score(probabilities, labels),
            bin_by_confidence(probabilities, labels),
        )


def build_temperature_policy(logits: Logits, labels: Labels) -> dict[str, Any]:
    """Fit a temperature to validation `logits`, and return it in a dict to be stored as a policy.

    The dict also has the cross-entropy before and after scaling, and `bound`, which is "lower" or "upper" if
    the temperature is at that end of its allowed range.
    """
    temperature = fit_temperature(logits, labels)
    return {
        "temperature": temperature,
        "bound": {MIN_TEMPERATURE: "lower", MAX_TEMPERATURE: "upper"}.get(temperature),
        "validation_ce": compute_mean_cross_entropy(compute_log_probabilities(logits, 1), labels),
        "validation_ce_scaled": compute_mean_cross_entropy(
            compute_log_probabilities(logits, temperature), labels
        ),
    }


def choose_temperatures(job: Job, validation: Mapping[int, SeedOutcomes]) -> None:
    """Fit a softmax temperature to each checkpoint's validation logits, and record it with `job.policy`.

    Nothing is recorded if the stage `validate` saved no logits.

    Args:
        validation: The outcomes on the validation split by training seed, which provide the true labels.
    """
    source = job.input("validate")
    if not any(name.startswith("logits_") for name in source.saved):
        return  # A protocol may have its own `validate`, which keeps only the outcomes that the order needs.
    for endpoint in ENDPOINTS:
        for arm in map(format_arm_name, SUBSETS):
            specs = {
                seed: build_temperature_policy(
                    source.load(f"logits_{arm}_{seed}_{endpoint}")["logits"], outcomes.labels
                )
                for seed, outcomes in validation.items()
            }
            for seed, spec in specs.items():
                job.policy("temperature", spec, arm=arm, seed=seed, endpoint=endpoint)
            values = {seed: spec["temperature"] for seed, spec in specs.items()}
            labels = {"endpoint": endpoint, "arm": arm}
            job.result(
                "subset_temperature", values, labels, note=_format_temperature_limit_note({arm: values})
            )


def record_scaled_results(job: Job, endpoint: str, seeds: Mapping[int, SeedOutcomes]) -> None:
    """Record test calibration metrics before and after scaling the logits by the frozen temperatures.

    The reliability diagram's bins are saved as the artifact `reliability_ENDPOINT`. Nothing is recorded if
    there are no logits or no temperatures.

    Args:
        endpoint: The checkpoint to evaluate: "selected" or "final".
        seeds: The test outcomes of that checkpoint, by seed.
    """
    order, source = job.input("order"), job.input("evaluate")
    if not source.saved or "temperature" not in order.policies:
        return  # A protocol's own `validate` or `evaluate` may keep no logits.
    temperatures: dict[str, dict[int, float]] = {format_arm_name(subset): {} for subset in SUBSETS}
    metrics: dict[tuple[str, str, int], CalibrationMetrics] = {}
    for arm, arm_temperatures in temperatures.items():
        for seed, outcomes in seeds.items():
            arm_temperatures[seed] = order.policy("temperature", arm=arm, seed=seed, endpoint=endpoint)[
                "temperature"
            ]
            logits = source.load(f"{arm}_{seed}_{endpoint}")["logits"]
            for scaling, temperature in zip(SCALINGS, (1, arm_temperatures[seed]), strict=True):
                metrics[scaling, arm, seed] = CalibrationMetrics.from_logits(
                    logits, outcomes.labels, temperature
                )

    reference = format_arm_name(BASELINE)
    for subset in SUBSETS:
        arm = format_arm_name(subset)
        labels = {"endpoint": endpoint, "arm": arm, "count": subset.bit_count()}
        arm_note = _format_temperature_limit_note({arm: temperatures[arm]})
        for scaling, note in zip(SCALINGS, (None, arm_note), strict=True):
            runs, scaling_labels = (
                {seed: metrics[scaling, arm, seed] for seed in seeds},
                labels | {"scaling": scaling},
            )
            job.result(
                "subset_brier", {seed: run.brier for seed, run in runs.items()}, scaling_labels, note=note
            )
            job.result(
                "subset_ece", {seed: run.bins.ece for seed, run in runs.items()}, scaling_labels, note=note
            )
        ce = {seed: metrics["after", arm, seed].ce for seed in seeds}
        job.result("subset_ce_scaled", ce, labels, note=arm_note)
        change = {seed: ce[seed] - metrics["after", reference, seed].ce for seed in seeds}
        pair_note = _format_temperature_limit_note({name: temperatures[name] for name in (arm, reference)})
        job.result("ce_change_scaled", change, labels, note=pair_note)
    job.save(f"reliability_{endpoint}", _stack_bins(metrics, list(seeds)))


def _stack_bins(metrics: Mapping[tuple[str, str, int], CalibrationMetrics], seeds: list[int]) -> Arrays:
    """Return the reliability diagram bins of all runs, as one array for each field of `ReliabilityBins`.

    Each array has the axes [before or after temperature scaling, training configuration, seed, bin]. The
    result also has `seeds` as an array.

    Args:
        metrics: Each run's calibration metrics, keyed by ("before" or "after", configuration name, seed).
    """
    runs = [
        asdict(metrics[scaling, format_arm_name(s), seed].bins)
        for scaling in SCALINGS
        for s in SUBSETS
        for seed in seeds
    ]
    shape = len(SCALINGS), len(SUBSETS), len(seeds), -1
    sums = {name: np.stack([run[name] for run in runs]).reshape(shape) for name in runs[0]}
    return {"seeds": np.array(seeds), **sums}


def _format_temperature_limit_note(temperatures: Mapping[str, Mapping[int, float]]) -> str | None:
    """Return a note that lists the runs whose temperature is at an end of its range, or None if none is.

    Args:
        temperatures: The fitted temperatures, by training configuration (arm) and then by seed.
    """
    runs = [
        f"{arm}, seed {seed}, T = {value:g}"
        for arm, seeds in temperatures.items()
        for seed, value in seeds.items()
        if value in (MIN_TEMPERATURE, MAX_TEMPERATURE)
    ]
    return f"temperature at a bound: {'; '.join(runs)}" if runs else None
