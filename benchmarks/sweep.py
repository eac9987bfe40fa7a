"""Time computing a network's logits under all 16 branch masks together, against one forward pass for each."""

from functools import partial

import torch

from benchmarks.harness import Ratio, report_speedup
from benchmarks.inference import InferenceWorkload
from runners.depth.inference.sweep import compute_all_mask_logits


def main(arguments: list[str] | None = None) -> list[Ratio]:
    """Time computing the logits of all 16 branch masks together, and return the speedup in a one-item list.

    The logits are first checked against those of the baseline, which runs one forward pass for each mask.
    """
    workload = InferenceWorkload.from_arguments(
        arguments, __doc__, "The 16-mask sweep", cpu_images=2048, rounds=4
    )
    candidate = partial(compute_all_mask_logits, workload.network, workload.inputs)

    def run_baseline() -> torch.Tensor:
        return torch.stack([workload.compute_baseline_logits(mask) for mask in range(16)])

    workload.check_logits(candidate(), run_baseline())
    candidate_timing, baseline_timing = workload.time_implementations(
        {"shared prefixes": candidate, "one forward for each mask": run_baseline}
    )
    return [report_speedup(candidate_timing, baseline_timing, target=4)]


if __name__ == "__main__":
    main()
