"""Time GPU training of the full-size network, both with many runs batched together and with a single run.

The baseline trains one run at a time, with CUDA graphs and `foreach` SGD.
"""

from functools import partial
from itertools import cycle

import torch

from benchmarks import device
from benchmarks.harness import Ratio
from benchmarks.training import BATCH_SIZE, EngineComparison
from runners.depth.engines.graph import GraphEngine
from runners.depth.engines.interface import Examples
from runners.depth.engines.selection import choose_engine

ARMS = ("residual", "plain", "unit_dropout", "sd_constant", "sd_decreasing")


def main(arguments: list[str] | None = None) -> list[Ratio]:
    """Parse the command-line `arguments`, and return the training speedups of batched runs and of one run."""
    parser = device.build_parser(__doc__, rounds=5)
    parser.add_argument("--runs", type=device.parse_positive_int, default=20, help="in the cohort")
    parser.add_argument("--steps", type=device.parse_positive_int, default=400, help="in a round")
    parser.set_defaults(device="cuda")
    options = parser.parse_args(arguments)
    ratios = []
    for run_count, target in ((options.runs, 3), (1, 1)):
        gpu = device.set_up_device(options, f"Training {run_count} at a time")
        generator = torch.Generator().manual_seed(0)
        inputs = torch.rand(options.steps * BATCH_SIZE, device.IMAGE_SIDE**2, generator=generator)
        examples = Examples(inputs.to(gpu), inputs[:, : device.CLASS_COUNT].argmax(1).to(gpu))
        trials = list(zip(cycle(ARMS), range(run_count)))
        comparison = EngineComparison(
            trials, (device.IMAGE_SIDE**2, *options.hidden, device.CLASS_COUNT), examples, options.rounds
        )
        ratio = comparison.measure_speedup(
            choose_engine(options.device, run_count),
            partial(GraphEngine, fused=False),
            baseline_name="CUDA graph, foreach SGD, one at a time",
            target=target,
            # TF32 flips some ReLUs: emulated on a CPU, it gives differences of up to 0.07.
            tolerance=0.15,
        )
        ratios.append(ratio)
    return ratios


if __name__ == "__main__":
    main()
