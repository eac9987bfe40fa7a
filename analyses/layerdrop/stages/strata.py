"""The stage that sets, from development data, the logit margin bins in which digits are compared (H2)."""

from dataclasses import asdict

from analyses.layerdrop.resilience import CorrectImages, Strata, build_strata, compute_margin_edges
from analyses.layerdrop.stages.findings import ResultCollector
from analyses.layerdrop.stages.parameters import get_count_parameter
from analyses.layerdrop.stages.states import State, list_trained_states, read_full_logits, read_sweep
from sealbook import Input, InputError, Job


def fix_strata(job: Job) -> None:
    """Compute each checkpoint's bins of logit margin, and record them with `job.policy`.

    An image's logit margin is its true-class logit minus its largest other logit. A later stage compares the
    digit classes within these bins. The bin edges are quantiles of the margins on the split `fit`. The bin
    weights come from the split `calibration`.
    """
    source, digits = job.input("sweep"), job.params["digits"]
    if len(digits) < 2 or len(set(digits)) < len(digits):
        raise InputError(
            f"H2 cannot compare the digits {digits}. Name two or more, each once, such as [1, 4, 9]."
        )
    findings = ResultCollector(job)
    for state in list_trained_states(job):
        edges = compute_margin_edges(
            read_correct_images(source, "fit", state), get_count_parameter(job, "bins", maximum=1000)
        )
        calibration = read_correct_images(source, "calibration", state)
        classes = range(read_full_logits(source, "fit", state).shape[-1])
        compared_strata, all_digit_strata = (
            build_strata(calibration, edges, digit_set, get_count_parameter(job, "min_images"))
            for digit_set in (digits, classes)
        )
        job.policy("strata", asdict(compared_strata), **state.identifiers)
        job.policy("strata_all_digits", asdict(all_digit_strata), **state.identifiers)
        _add_bin_results(findings, state, compared_strata)
    findings.write_results()


def _add_bin_results(findings: ResultCollector, state: State, strata: Strata) -> None:
    for index, edge in enumerate(strata.edges):
        findings.add_value(state, "margin_bin_upper_edge", edge, bin=index)
    for index in range(len(strata.edges) + 1):
        findings.add_value(state, "margin_bin_weight", strata.get_weight(index), bin=index)


def read_correct_images(source: Input, split: str, state: State) -> CorrectImages:
    """Read the images of `split` that the checkpoint `state` classifies correctly with no branch deleted.

    Args:
        source: The job that evaluated the checkpoint under every branch mask.
    """
    return CorrectImages.from_sweep(read_sweep(source, split, state), read_full_logits(source, split, state))
