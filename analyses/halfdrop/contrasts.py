"""The stage `compare`, which compares the test results of the halfdrop study's trained networks.

The networks differ in which residual branches were randomly skipped in training. A result's name is the kind
of comparison followed by the measure, such as `edge_harm_rate`. `generate_contrasts` defines the kinds of
comparison.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from analyses.halfdrop.choice import build_order_policy
from analyses.halfdrop.measures import CHANGES, LEVELS, Measures, average_measures, compare_to_reference
from analyses.halfdrop.outcomes import SeedOutcomes, read_outcomes_by_seed
from analyses.halfdrop.scaling import record_scaled_results
from analyses.halfdrop.subsets import (
    BASELINE,
    BRANCHES,
    ENDPOINTS,
    EVERY_BRANCH,
    ORDERS,
    SUBSETS,
    add_branch,
    format_arm_name,
    format_order_name,
    list_prefix_subsets,
    list_subsets_without_branch,
)
from sealbook import CheckError, Job

HEADLINES = {"selected": "accuracy_change_pp", "final": "ce_change"}


@dataclass(frozen=True)
class Contrast:
    """A comparison of trained networks that is averaged over one or more pairs of networks.

    A network is identified by its subset: the bit mask of the residual branches that were randomly skipped in
    its training.

    Attributes:
        family: The prefix of the names of the comparison's results.
        labels: The labels to record with those results.
        measures: The names of the measures to record, such as "accuracy".
    """

    family: str
    labels: dict[str, str | int]
    pairs: Sequence[tuple[int, int]]
    """Pairs of a subset and its reference. Their comparisons are averaged within each seed."""
    measures: Sequence[str] = LEVELS + CHANGES
    label: int | None = None
    """If set, only the examples of this class are compared."""

    def compute_measures(self, outcomes: SeedOutcomes) -> Measures:
        """Compare the two networks of each of `self.pairs`, and return each measure's mean over the pairs.

        Args:
            outcomes: The per-example predictions and losses of all networks trained with one seed.
        """
        selected = outcomes if self.label is None else outcomes.select_class(self.label)
        return average_measures([compare_to_reference(selected, *pair) for pair in self.pairs])


def generate_contrasts(classes: Sequence[int]) -> Iterator[Contrast]:
    """Yield every comparison between trained networks that the halfdrop study records.

    A network is identified by the subset of its residual branches that were randomly skipped in training. The
    baseline is the network that skipped none. Each comparison belongs to one of these families.

    "subset" compares one network with the baseline. "class" does so on the examples of one of `classes`.
    "count" averages the "subset" comparisons over all subsets of one size. "path" compares with the baseline
    each network that results from adding the branches one at a time, in a given order.

    "edge" compares a subset plus one branch with the same subset without that branch. "branch" averages the
    "edge" comparisons that add the same branch. "context" averages those that add the same branch to subsets
    of the same size.
    """
    for subset in SUBSETS:
        pair, arm = (subset, BASELINE), format_arm_name(subset)
        yield Contrast("subset", {"arm": arm, "count": subset.bit_count()}, [pair])
        for label in classes:
            yield Contrast("class", {"arm": arm, "label": label}, [pair], label=label)
    for count in range(len(BRANCHES) + 1):
        yield Contrast("count", {"count": count}, [(s, BASELINE) for s in SUBSETS if s.bit_count() == count])
    for branch in BRANCHES:
        edges = [(add_branch(context, branch), context) for context in list_subsets_without_branch(branch)]
        for subset, context in edges:
            edge_labels = {"arm": format_arm_name(subset), "reference": format_arm_name(context)}
            yield Contrast("edge", {"branch": branch, **edge_labels}, [(subset, context)], CHANGES)
        yield Contrast("branch", {"branch": branch}, edges, CHANGES)
        for count in range(len(BRANCHES)):
            edges_of_size = [edge for edge in edges if edge[1].bit_count() == count]
            yield Contrast("context", {"branch": branch, "count": count}, edges_of_size, CHANGES)
    for order in ORDERS:
        for count, subset in enumerate(list_prefix_subsets(order)):
            path_labels: dict[str, str | int] = {
                "order": format_order_name(order),
                "count": count,
                "arm": format_arm_name(subset),
            }
            yield Contrast("path", path_labels, [(subset, BASELINE)], (*LEVELS, "accuracy_change_pp"))


def compare_subsets(job: Job) -> None:
    """Record test comparisons between networks that randomly skipped different branches in training.

    The comparisons are recorded for the best-validation checkpoints and for the final ones. Calibration
    results after temperature scaling are recorded too.

    Raises:
        CheckError: Recomputing the policy `order` from the validation data does not give the frozen policy.
    """
    _check_frozen_branch_order(job)
    for endpoint in ENDPOINTS:
        seeds = read_outcomes_by_seed(job.input("evaluate"), "test", endpoint)
        name = HEADLINES[endpoint]
        headline = {
            seed: compare_to_reference(outcomes, EVERY_BRANCH, BASELINE)[name]
            for seed, outcomes in seeds.items()
        }
        job.result(name, headline, {"endpoint": endpoint}, note="subset15 minus subset0")
        for contrast in generate_contrasts(np.unique(next(iter(seeds.values())).labels).tolist()):
            _record_contrast(job, contrast, endpoint, seeds)
        for seed, outcomes in seeds.items():
            harmed, repaired = (
                np.stack([flag(s) for s in SUBSETS])
                for flag in (outcomes.flag_harmed, outcomes.flag_repaired)
            )
            job.save(f"flags_{seed}_{endpoint}", {"harmed": harmed, "repaired": repaired})
        record_scaled_results(job, endpoint, seeds)


def _record_contrast(job: Job, contrast: Contrast, endpoint: str, seeds: dict[int, SeedOutcomes]) -> None:
    measures_by_seed = {seed: contrast.compute_measures(outcomes) for seed, outcomes in seeds.items()}
    for measure in contrast.measures:
        values = {seed: seed_measures[measure] for seed, seed_measures in measures_by_seed.items()}
        note = "undefined where the reference gets no example right" if None in values.values() else None
        job.result(
            f"{contrast.family}_{measure}", values, {"endpoint": endpoint, **contrast.labels}, note=note
        )


def _check_frozen_branch_order(job: Job) -> None:
    """Raise `CheckError` unless recomputing the policy `order` from validation data gives the frozen one.

    The recomputation also checks that the runs of each seed share their initial weights, data and random
    draws.
    """
    validation = read_outcomes_by_seed(job.input("validate"), "validation", "selected")
    if build_order_policy(job.inputs("train"), validation) != job.input("order").policy("order"):
        raise CheckError("The validation records no longer give the frozen order. Run `sealbook audit`.")
