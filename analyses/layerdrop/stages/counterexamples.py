"""The stage that computes numerical counterexamples to false statements about deleting layers."""

from analyses.layerdrop.counterexamples import (
    build_published_counterexamples,
    build_unpublished_counterexamples,
)
from sealbook import Job


def execute(job: Job) -> None:
    """Compute the counterexamples to false statements about deleting layers, and record their numbers.

    The numbers are deterministic, so each is recorded once, under seed 0.
    """
    families = {
        "counterexample": build_published_counterexamples(),
        "further_counterexample": build_unpublished_counterexamples(),
    }
    for name, examples in families.items():
        for example in examples:
            for quantity, value in example.quantities.items():
                labels = {"example": example.name, "quantity": quantity}
                job.result(name, {0: value}, labels, note=f"False claim: {example.false_claim}")
