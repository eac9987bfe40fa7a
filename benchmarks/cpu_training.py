"""Time CPU training of the 48 runs of the study halfdrop-digits, against autograd with one run at a time.

Each timing round trains for one epoch.
"""

from benchmarks import device
from benchmarks.training import BATCH_SIZE, EngineComparison
from runners.depth import data
from runners.depth.engines.reference import ReferenceEngine
from runners.depth.engines.selection import choose_engine
from runners.depth.examples import take_first_examples, to_examples

TRIALS = [(f"subset{subset}", seed) for subset in range(16) for seed in (201, 202, 203)]
MAX_STEPS_PER_EPOCH = 32


def main(arguments: list[str] | None = None) -> None:
    """Time Sealbook's CPU training code, and print its speedup over a baseline.

    The baseline uses plain PyTorch autograd, and trains one run at a time.
    """
    parser = device.build_parser(__doc__, rounds=15, hidden=device.NARROW_HIDDEN)
    parser.add_argument("--data", help="a directory of IDX files, to use in place of the digits")
    parser.set_defaults(device="cpu")
    options = parser.parse_args(arguments)
    torch_device = device.set_up_device(
        options, f"Training {len(TRIALS)} runs on {options.data or 'the digits'}"
    )
    splits = data.idx(options.data).splits if options.data else data.digits()
    examples = take_first_examples(
        to_examples(splits["train"], torch_device), MAX_STEPS_PER_EPOCH * BATCH_SIZE
    )
    widths = (examples.inputs.shape[1], *options.hidden, int(examples.labels.max()) + 1)
    EngineComparison(TRIALS, widths, examples, options.rounds).measure_speedup(
        choose_engine(options.device, len(TRIALS)),
        ReferenceEngine,
        baseline_name="autograd, one run at a time",
        target=None if options.data else 3,
        tolerance=0.02,
    )


if __name__ == "__main__":
    main()
