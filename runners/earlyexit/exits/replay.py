"""The stages that apply early-exit policies (stopping rules) to stored hidden states, without the model."""

import json
import logging
from collections.abc import Mapping

import numpy as np

from runners.earlyexit.exits import rules
from runners.earlyexit.exits.decisions import apply_policy, create_cached_reader
from runners.earlyexit.exits.readout import Readout
from sealbook import Arrays, Input, InputError, Job, Reference

logger = logging.getLogger(__name__)


def _load_features(job: Job) -> Arrays:
    return job.input(f"{job.params['split']}_features").load("features")


def sweep(job: Job) -> None:
    """Classify one split with every candidate early-exit rule, and save the results as `sweep`.

    A rule decides after which decoder block each message is classified. The job parameter `split` names the
    split. Each message's prediction and depth are saved, so analyses can compare the rules without executing
    them.
    """
    readout, features = Readout.from_arrays(job.input("heads").weights("final")), _load_features(job)
    read_signals = create_cached_reader(readout, features)
    candidates = rules.list_candidate_policies(readout.depths)
    outcomes = [apply_policy(policy, len(features["label"]), read_signals) for policy in candidates]
    job.save(
        "sweep",
        {
            "id": features["id"],
            "label": features["label"],
            "exits": features["depths"],
            "seed": np.array([job.input("heads").params["seed"]]),
            "policy": np.array([json.dumps(policy) for policy in candidates], dtype=object),
            "prediction": np.stack([outcome.prediction for outcome in outcomes]),
            "depth": np.stack([outcome.depth for outcome in outcomes]),
        },
    )


def _record_policy_outcomes(
    job: Job, heads: Input, features: Arrays, policies: Mapping[str, rules.Policy]
) -> None:
    readout = Readout.from_arrays(heads.weights("final"))
    read_signals = create_cached_reader(readout, features)
    count, blocks = len(features["label"]), readout.depths[-1]
    full = Reference(
        "full", apply_policy(rules.make_fixed_policy(readout.depths, blocks), count, read_signals).prediction
    )
    for name, policy in policies.items():
        outcome = apply_policy(policy, count, read_signals)
        job.policy_outcome(
            name,
            job.params["split"],
            labels=features["label"],
            predictions=outcome.prediction,
            cost=outcome.depth / blocks,
            reference=full,
            extra={"id": features["id"], "depth": outcome.depth, "p_block": outcome.p_block},
            arm=heads.params["arm"],
            seed=heads.params["seed"],
        )


def _get_head_policies(policy_input: Input, heads: Input) -> dict[str, rules.Policy]:
    """Return the early-exit rules, by name, that an earlier job chose for one kind of classifier.

    Args:
        policy_input: The job that chose the rules.
        heads: The job that trained the classifier heads. Its parameter `arm` is their kind, "linear" or
            "mlp".
    """
    return {
        row["name"]: row["spec"] for row in policy_input.rows("policies") if row["arm"] == heads.params["arm"]
    }


def evaluate(job: Job) -> None:
    """Classify one split with the early-exit rules that earlier stages chose, and record the results.

    A rule decides after which decoder block each message is classified. The job parameter `split` names the
    split. The rules come from the stages that the parameter `policies_from` lists, and from the stage
    `certify_both` if `job` depends on it. No other rule is evaluated.
    """
    heads, features = job.input("heads"), _load_features(job)
    chosen = [job.input(stage).policies for stage in job.params["policies_from"]]
    try:
        chosen.append(_get_head_policies(job.input("certify_both"), heads))
    except InputError as error:  # A variant's `needs` may omit this stage.
        logger.debug("Skipping the policies of certify_both: %s", error)
    for policies in chosen:
        _record_policy_outcomes(job, heads, features, policies)
    job.save("exits", {"depths": features["depths"]})


def evaluate_cascades(job: Job) -> None:
    """Classify one split with the early-exit rules of the stage `cascade`, and record the results.

    A rule decides after which decoder block each message is classified. The job parameter `split` names the
    split. `job` evaluates the rules for every kind of classifier head (linear or MLP) that was trained.
    """
    features = _load_features(job)
    for heads in job.inputs("heads"):
        _record_policy_outcomes(job, heads, features, _get_head_policies(job.input("cascade"), heads))
    job.save("exits", {"depths": features["depths"]})
