"""The stage that evaluates the frozen branch-skipping policies on the test split (hypothesis H5).

No network runs here. Each prediction is looked up in the stored outcomes for the mask that the policy picks.
"""

import numpy as np

from analyses.layerdrop import routing
from analyses.layerdrop.masks import FULL, MASKS, Sweep
from analyses.layerdrop.stages.findings import ResultCollector
from analyses.layerdrop.stages.states import State, list_trained_states, read_sweep
from analyses.layerdrop.values import Bools, Ints
from sealbook import Job, Reference

SCORED = ("router", "shuffled")


def evaluate(job: Job) -> None:
    """Record the test outcomes of each checkpoint's frozen branch-skipping policies, and of two baselines.

    One baseline is the full network. The other permutes, among the images, the masks that the policy `router`
    assigns. The job's parameter `policies` maps a stage's name to the names of the policies that it recorded.
    """
    images, findings = routing.RouterInputs(job.split("test")), ResultCollector(job)
    for state in list_trained_states(job):
        sweep = read_sweep(job.input("test_sweep"), "test", state)
        frozen = {
            name: job.input(stage).policy(name, **state.identifiers)
            for stage, names in job.params["policies"].items()
            for name in names
        }
        routes = {name: routing.apply_routing_policy(policy, images) for name, policy in frozen.items()}
        routes["shuffled"] = routing.shuffle_masks(routes["router"], job.params["shuffle_seed"])
        routes["full"] = routing.apply_routing_policy(routing.make_static_policy(FULL), images)
        for name, masks in routes.items():
            _record_outcome(job, state, name, masks, sweep)
            _add_policy_scores(findings, state, name, masks, sweep)
        for name in SCORED:
            _record_scores(job, state, name, sweep.correct[routes[name], np.arange(len(images))])

        tallies = {name: routing.count_policy_outcomes(masks, sweep) for name, masks in routes.items()}
        for name, policy in frozen.items():
            findings.add_value(
                state,
                "policy_kept_tolerance",
                tallies[name].is_within_tolerance(policy["tolerance"]),
                policy=name,
            )
        for other in ("shuffled", "static"):
            gain = (tallies[other].net_errors - tallies["router"].net_errors) / len(images)
            findings.add_value(state, f"router_minus_{other}", gain)
        findings.add_value(
            state, "router_minus_expected", routing.compute_gain_over_shuffles(routes["router"], sweep)
        )
        for mask in MASKS:
            findings.add_value(state, "router_images", int(np.sum(routes["router"] == mask)), mask=mask)
    findings.write_primary_result("h5_routing", "router_minus_shuffled", "positive")
    findings.write_results({"router_minus_shuffled": "positive", "router_minus_expected": "positive"})


def _record_scores(job: Job, state: State, policy: str, correct: Bools) -> None:
    """Record whether each test image is classified correctly when checkpoint `state` uses `policy`.

    The boolean scores `correct` are stored under the experimental condition (arm) "METHOD/POLICY", where
    METHOD is the checkpoint's training method. Each policy needs a separate arm, because a claim's confidence
    interval accounts for rare prediction changes only when it compares the binary scores of two arms.
    """
    arm = f"{state.arm}/{policy}"
    job.scores("test", {"correct": correct}, arm=arm, seed=state.seed, endpoint=state.endpoint)


def _record_outcome(job: Job, state: State, name: str, masks: Ints, sweep: Sweep) -> None:
    selection = masks, np.arange(len(masks))
    job.policy_outcome(
        name,
        "test",
        labels=sweep.labels,
        predictions=sweep.predictions[selection],
        ce=sweep.ce[selection],
        cost=sweep.macs[masks] / sweep.macs[FULL],
        reference=Reference(f"mask {FULL}", sweep.predictions[FULL]),
        extra={"masks": masks.astype(np.uint8)},
        **state.identifiers,
    )


def _add_policy_scores(findings: ResultCollector, state: State, name: str, masks: Ints, sweep: Sweep) -> None:
    findings.add_fields(state, "policy", routing.score_policy(masks, sweep), policy=name)
    for digit in np.unique(sweep.labels).tolist():
        score = routing.score_policy(masks[sweep.labels == digit], sweep.select_class(digit))
        findings.add_fields(state, "policy_digit", score, policy=name, digit=digit)
