"""The stage `nominate`, which records the early-exit policy whose latency a later stage will measure.

It runs before the freeze, so a mistake in its parameters is found while the test split is still sealed.
"""

from analyses.earlyexit.certified import get_jointly_certified_policies
from sealbook import InputError, Job


def nominate(job: Job) -> None:
    """Validate the job's choice of the policy to time, and record that choice as the policy `timed`.

    The job's parameters are `head` (the kind of classifier head), `policy` (a policy's name) and `passes`
    (the number of timing repetitions).
    """
    head, name, passes = (job.params[key] for key in ("head", "policy", "passes"))
    policy_inputs = [
        policy_input for stage in job.params["policies_from"] for policy_input in job.inputs(stage)
    ]
    policies = {
        k: v
        for policy_input in policy_inputs
        if policy_input.params["arm"] == head
        for k, v in policy_input.policies.items()
    }
    if not policies:
        heads = sorted({policy_input.params["arm"] for policy_input in policy_inputs})
        raise InputError(f'nominate.head is "{head}". Choose from: {", ".join(heads)}.')
    policies |= get_jointly_certified_policies(job, head)
    if name not in policies:
        raise InputError(f'nominate.policy is "{name}". Choose from: {", ".join(policies)}.')
    if type(passes) is not int or passes < 1:
        raise InputError(f"nominate.passes is {passes!r}. Give a whole number above zero.")
    job.policy(
        "timed",
        {"head": head, "policy": name, "passes": passes, "early": policies[name], "full": policies["full"]},
    )
