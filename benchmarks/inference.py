"""The network and images that the inference benchmarks time.

The weights and pixels are random, because their values do not affect the time.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks import device
from benchmarks.harness import Timing, check_agreement, time_interleaved
from runners.depth.evaluation import BATCH
from runners.depth.model import Network, convert_mask_to_gains, initialise_network

TEST_IMAGES = 10_000


@dataclass(frozen=True, eq=False)
class InferenceWorkload:
    """A random network and images, with the number of rounds to time and the tolerance for logits."""

    network: Network
    images: Tensor
    inputs: Tensor
    rounds: int
    tolerance: float

    @classmethod
    def from_arguments(
        cls, arguments: list[str] | None, description: str | None, title: str, *, cpu_images: int, rounds: int
    ) -> "InferenceWorkload":
        """Parse the command-line `arguments`, and build a random network and images on the chosen device.

        Args:
            description: The description that `--help` shows.
            title: The benchmark's name, which is printed with the hardware description.
            cpu_images: The default number of images if the device is a CPU.
            rounds: The default number of timing repetitions.
        """
        parser = device.build_parser(description, rounds=rounds)
        parser.add_argument(
            "--images", type=device.parse_positive_int, help=f"{cpu_images} on a CPU, else {TEST_IMAGES}"
        )
        parser.add_argument("--tf32", action="store_true", help="for both sides, on a GPU")
        options = parser.parse_args(arguments)
        image_count = options.images or (cpu_images if options.device == "cpu" else TEST_IMAGES)
        torch_device = device.set_up_device(options, f"{title}, {image_count:,} images")
        if options.tf32:
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        shape = (image_count, device.IMAGE_SIDE, device.IMAGE_SIDE)
        generator = torch.Generator().manual_seed(0)
        images = torch.randint(device.MAX_PIXEL_VALUE + 1, shape, generator=generator, dtype=torch.uint8)
        images = images.to(torch_device)
        widths = (device.IMAGE_SIDE**2, *options.hidden, device.CLASS_COUNT)
        network = initialise_network(widths, seed=0).copy(torch_device)
        inputs = images.flatten(1) / device.MAX_PIXEL_VALUE
        return cls(network, images, inputs, options.rounds, 2e-2 if options.tf32 else 1e-4)

    def compute_baseline_logits(self, mask: int, rows: Tensor | slice = slice(None)) -> Tensor:
        """Return the logits of the unoptimised forward pass for the images that `rows` indexes.

        That pass skips the residual branches whose bit in `mask` is 0. In the other layers it computes every
        output unit, even those that no later layer reads.
        """
        batches = torch.split(self.inputs[rows], BATCH)
        return torch.cat([self.network.forward(x, convert_mask_to_gains(mask)) for x in batches])

    def check_logits(self, actual: Tensor, expected: Tensor) -> None:
        """Exit the process if max |`actual` - `expected`| / max |`expected`| exceeds `self.tolerance`."""
        relative_error = (actual - expected).abs().max() / expected.abs().max()
        check_agreement("largest relative gap between logits", float(relative_error), self.tolerance)

    def time_implementations(self, implementations: Mapping[str, Callable[[], object]]) -> list[Timing]:
        """Time each of `implementations` in `self.rounds` rounds, and return the timings.

        On a GPU there are 20 times as many rounds, because one call takes only about 1 ms.
        """
        rounds = self.rounds if self.network.device.type == "cpu" else 20 * self.rounds
        return time_interleaved(
            implementations, rounds, partial(device.synchronize_device, self.network.device)
        )
