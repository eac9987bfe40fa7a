"""The stage that selects the cheapest branch-skipping policies within an error tolerance."""

from analyses.layerdrop import routing
from analyses.layerdrop.stages.parameters import get_count_parameter, get_fraction_parameter
from analyses.layerdrop.stages.states import list_trained_states, read_sweep
from sealbook import Job


def choose(job: Job) -> None:
    """Select a fixed branch mask, and a decision tree that picks a mask per image, for each checkpoint.

    Each is the cheapest candidate whose added error rate on the calibration split is at most the job's
    parameter `tolerance`. It is recorded as a policy, together with all candidates.
    """
    source, tolerance = job.input("sweep"), get_fraction_parameter(job, "tolerance")
    fit, calibration = (routing.RouterInputs(job.split(name)) for name in ("fit", "calibration"))
    patch = get_count_parameter(job, "patch", maximum=fit.side)
    tree_options = {
        "depth": get_count_parameter(job, "depth"),
        "min_leaf": get_count_parameter(job, "min_leaf"),
        "seed": job.params["tree_seed"],
    }
    for state in list_trained_states(job):
        sweep = read_sweep(source, "calibration", state)
        tree = routing.fit_tree(
            fit.get_patch_features(patch), read_sweep(source, "fit", state), **tree_options
        )
        families = {
            "static": routing.list_static_policies(),
            "router": routing.build_routers(tree, sweep.macs, job.params["penalties"], patch),
        }
        for name, policies in families.items():
            candidates = routing.evaluate_candidates(policies, calibration, sweep)
            spec = routing.choose_candidate(candidates, tolerance).build_spec(tolerance)
            job.policy(
                name,
                spec | {"candidates": [candidate.to_json() for candidate in candidates]},
                **state.identifiers,
            )
