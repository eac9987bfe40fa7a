"""The stage that compares digits' accuracy under branch deletion at equal logit margin (hypothesis H2)."""

from analyses.layerdrop.resilience import (
    CorrectImages,
    Strata,
    compute_digit_variance,
    compute_raw_contrast,
    compute_standardised_resilience,
    contrast_first_with_rest,
    run_permutation_test,
    summarize_digit,
    summarize_digit_by_bin,
)
from analyses.layerdrop.stages.findings import ResultCollector
from analyses.layerdrop.stages.parameters import get_count_parameter
from analyses.layerdrop.stages.states import State, list_trained_states
from analyses.layerdrop.stages.strata import read_correct_images
from sealbook import Job


def measure(job: Job) -> None:
    """Record how the digit classes differ in test accuracy when two of a checkpoint's branches are deleted.

    The difference is recorded both raw and adjusted for logit margin, the latter with a permutation p-value.
    """
    findings, frozen = ResultCollector(job), job.input("strata")
    permutation_options = {"rounds": get_count_parameter(job, "rounds"), "seed": job.params["shuffle_seed"]}
    for state in list_trained_states(job):
        test = read_correct_images(job.input("test_sweep"), "test", state)
        compared_strata, all_digit_strata = (
            Strata(**frozen.policy(name, **state.identifiers)) for name in ("strata", "strata_all_digits")
        )
        findings.add_value(state, "resilience_raw", compute_raw_contrast(test, compared_strata.digits))
        findings.add_fields(
            state,
            "resilience",
            run_permutation_test(test, compared_strata, contrast_first_with_rest, **permutation_options),
        )
        findings.add_fields(
            state,
            "resilience_variance",
            run_permutation_test(test, all_digit_strata, compute_digit_variance, **permutation_options),
        )
        _add_digit_breakdown(findings, state, test, compared_strata, all_digit_strata.digits)
    findings.write_primary_result("h2_resilience", "resilience_adjusted", "positive")
    findings.write_results({"resilience_adjusted": "positive"})


def _add_digit_breakdown(
    findings: ResultCollector, state: State, test: CorrectImages, strata: Strata, classes: list[int]
) -> None:
    """Add to `findings` the mean `test.resilience` (accuracy under branch deletion) of each digit.

    Each of `classes` gets a raw mean, and a mean reweighted by the logit margin bins of `strata`. The digits
    in `strata` also get a mean for each bin.
    """
    for digit in classes:
        findings.add_fields_with_quantity_label(
            state, "resilience_by_digit", summarize_digit(test, digit), digit=digit
        )
        adjusted = compute_standardised_resilience(test, strata, digit)
        findings.add_value(state, "resilience_by_digit", adjusted, digit=digit, quantity="standardised")
    for digit in strata.digits:
        for index, bin_summary in enumerate(summarize_digit_by_bin(test, strata.edges, digit)):
            findings.add_fields_with_quantity_label(
                state, "resilience_by_bin", bin_summary, bin=index, digit=digit
            )
