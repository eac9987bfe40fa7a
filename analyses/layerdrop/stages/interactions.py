"""The stages that measure how the effects of a network's residual branches interact (hypothesis H4)."""

from itertools import combinations

import numpy as np

from analyses.layerdrop import interactions as h4
from analyses.layerdrop.masks import BRANCHES, FULL
from analyses.layerdrop.stages.findings import ResultCollector
from analyses.layerdrop.stages.states import State, list_trained_states, read_sweep
from analyses.layerdrop.values import Floats
from sealbook import CheckError, Job

INVERSION_TOLERANCE = 1e-12


def measure(job: Job) -> None:
    """Record how strongly the four residual branches interact in each checkpoint's test logits and loss.

    The logits under the 16 branch masks are expanded in Walsh and Möbius coefficients, whose squared sums are
    recorded by degree. The extra loss from deleting each pair of branches together is recorded too.
    """
    source, findings = job.input("test_sweep"), ResultCollector(job)
    for state in list_trained_states(job):
        changes = h4.compute_logit_changes(source.load(f"{state.name}/test/logits")["logits"])
        walsh, moebius = h4.apply_walsh_transform(changes), h4.apply_moebius_transform(changes)
        _check_transform_round_trip(state, "Walsh", h4.invert_walsh_transform(walsh), changes)
        _check_transform_round_trip(state, "Möbius", h4.invert_moebius_transform(moebius), changes)
        ce, energy = read_sweep(source, "test", state).ce, h4.compute_degree_energies(walsh)
        job.scores(
            "test", {"higher_order_fraction": h4.compute_higher_order_shares(energy)}, **state.identifiers
        )
        findings.add_value(state, "higher_order_fraction", h4.average_higher_order_share(energy))
        findings.add_value(state, "higher_order_energy", float(energy[2:].sum(axis=0).mean()))
        spectra = {
            "walsh_energy": energy,
            "moebius_energy": h4.compute_degree_energies(moebius),
            "ce_energy": h4.compute_degree_energies(h4.apply_walsh_transform(ce[..., None])),
        }
        for name, spectrum in spectra.items():
            for degree in range(1, BRANCHES + 1):
                findings.add_value(state, name, float(spectrum[degree].mean()), degree=degree)
        for first, second in combinations(range(1, BRANCHES + 1), 2):
            findings.add_value(
                state,
                "double_deletion",
                h4.compute_deletion_interaction(ce, first, second),
                first=first,
                second=second,
            )
    findings.write_primary_result("h4_interactions", "higher_order_fraction", "negative", contrast=True)
    findings.write_results()
    findings.write_differences_from_control("higher_order_fraction", "negative")
    findings.write_differences_from_control("higher_order_energy")


def interpolate(job: Job) -> None:
    """Record how well each checkpoint's logits with partly scaled branches are predicted by interpolation.

    The interpolation is between the logits under the 16 masks that switch each branch fully on or off.
    """
    findings = ResultCollector(job)
    for state in list_trained_states(job):
        probed = job.input("probe").load(f"{state.name}/gains")
        errors = h4.measure_interpolation_errors(probed["corners"], probed["points"], probed["logits"])
        findings.add_fields(state, "interpolation", errors)
    findings.write_results()


def mix_survival(job: Job) -> None:
    """Record, for each checkpoint and branch, how random dropping differs from running the branch unscaled.

    As in training, the branch is either skipped or divided by its keep probability.
    """
    source, findings = job.input("probe"), ResultCollector(job)
    labels = source.load("probe")["labels"]
    for state in list_trained_states(job):
        probed = source.load(f"{state.name}/gains")
        for bit, survival in enumerate(probed["survival"]):
            mixture = h4.compare_stochastic_depth_to_full(
                survival,
                boosted=probed["boosted"][bit],
                skipped=probed["corners"][FULL - (1 << bit)],
                full=probed["corners"][FULL],
                labels=labels,
            )
            findings.add_fields(state, "mixture", mixture, branch=bit + 1)
    findings.write_results()


def _check_transform_round_trip(state: State, transform: str, restored: Floats, original: Floats) -> None:
    error = float(np.abs(restored - original).max())
    if not error <= INVERSION_TOLERANCE * max(1.0, float(np.abs(original).max())):
        raise CheckError.quoting(
            f"The {transform} transform of {state.name} does not invert",
            f": it is off by {error:.1e}",
            ". Check that the sweep's logits are finite.",
        )
