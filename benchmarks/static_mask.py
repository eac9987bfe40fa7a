"""Time inference in which the same residual branches are skipped for every image.

An implementation that omits the hidden units that no later layer reads is compared with one that computes
them all.
"""

from functools import partial

from benchmarks.harness import Ratio, report_speedup
from benchmarks.inference import InferenceWorkload
from runners.depth.inference.static import compute_fixed_mask_logits

TARGETS = {10: 1.15, 0: None}


def main(arguments: list[str] | None = None) -> list[Ratio]:
    """Time inference that omits the hidden units that no later layer reads, and return its speedups.

    There is one speedup for each key of `TARGETS`, which is a bit mask of the residual branches that run. The
    baseline computes every hidden unit. The logits of both implementations are first checked for agreement.
    """
    workload = InferenceWorkload.from_arguments(arguments, __doc__, "Static masks", cpu_images=4096, rounds=9)
    ratios = []
    for mask, target in TARGETS.items():
        print(f"Mask {mask}")
        candidate, baseline = (
            partial(compute_fixed_mask_logits, workload.network, workload.inputs, mask),
            partial(workload.compute_baseline_logits, mask),
        )
        workload.check_logits(candidate(), baseline())
        candidate_timing, baseline_timing = workload.time_implementations(
            {f"mask {mask}, live columns only": candidate, "every column": baseline}
        )
        ratios.append(report_speedup(candidate_timing, baseline_timing, target))
    return ratios


if __name__ == "__main__":
    main()
