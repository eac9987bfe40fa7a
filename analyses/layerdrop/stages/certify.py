"""The stages that rank branch-skipping policies, then test their error rates on a previously unused split."""

from analyses.layerdrop import routing
from analyses.layerdrop.masks import FULL
from analyses.layerdrop.ordering import rank_by_p_value
from analyses.layerdrop.stages.parameters import get_fraction_parameter
from analyses.layerdrop.stages.states import list_trained_states, read_sweep
from sealbook import InputError, Job

FAMILIES = ("static", "router")


def order(job: Job) -> None:
    """Rank each checkpoint's candidate branch-skipping policies for testing by the stage `certify`.

    The job's parameter `alpha` is the allowed increase in error rate over the full network. This also records
    the cheapest candidate whose observed increase on calibration data is at most `alpha`, so that it can be
    compared with the candidate that the hypothesis tests select.
    """
    alpha = get_fraction_parameter(job, "alpha")
    for state in list_trained_states(job):
        for family in FAMILIES:
            stored = job.input("choose").policy(family, **state.identifiers)["candidates"]
            candidates = [routing.Candidate.from_json(candidate) for candidate in stored]
            plan = {
                "candidates": [
                    {**candidate.policy, "tolerance": alpha}
                    for candidate in rank_by_p_value(candidates, alpha)
                ],
                "fallback": {**routing.make_static_policy(FULL), "tolerance": alpha},
            }
            job.policy(f"{family}_order", plan, **state.identifiers)
            job.policy(
                f"{family}_at_alpha",
                routing.choose_candidate(candidates, alpha).build_spec(alpha),
                **state.identifiers,
            )


def certify(job: Job) -> None:
    """Select branch-skipping policies for each checkpoint, with a statistical bound on their added error.

    The candidates are tested on the certification split, in the order that the stage `order` recorded. One
    fixed branch mask and one decision tree over masks are recorded for each checkpoint.

    Raises:
        InputError: The stages `order` and `certify` declare different error limits (`alpha`).
    """
    images, order_input = routing.RouterInputs(job.split("certification")), job.input("order")
    for state in list_trained_states(job):
        sweep = read_sweep(job.input("certification_sweep"), "certification", state)
        for family in FAMILIES:
            policies = order_input.policy(f"{family}_order", **state.identifiers)["candidates"]
            tallies = [candidate.tally for candidate in routing.evaluate_candidates(policies, images, sweep)]
            spec = job.certify(
                f"{family}_certified",
                order_input,
                f"{family}_order",
                harmed=[tally.harmed for tally in tallies],
                repaired=[tally.repaired for tally in tallies],
                costs=[1 - tally.mac_saving for tally in tallies],
                **state.identifiers,
            )
            if spec["tolerance"] != spec["certificate"]["alpha"]:
                raise InputError(
                    f"The stage order has alpha {spec['tolerance']}, but the stage certify declares "
                    f"{spec['certificate']['alpha']}. Give them the same alpha."
                )
