"""Command-line options and device setup that the PyTorch benchmarks share."""

import argparse

import torch

from benchmarks.harness import describe_cpu

FULL_HIDDEN = (2500, 2000, 1500, 1000, 500)
NARROW_HIDDEN = (125, 100, 75, 50, 25)
IMAGE_SIDE, MAX_PIXEL_VALUE, CLASS_COUNT = 28, 255, 10  # as in MNIST


def parse_positive_int(text: str) -> int:
    """Convert the command-line value `text` to an integer.

    Raises:
        argparse.ArgumentTypeError: The integer is less than 1.
    """
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more; got {text}")
    return int(text)


def build_parser(
    description: str | None, *, rounds: int, hidden: tuple[int, ...] = FULL_HIDDEN
) -> argparse.ArgumentParser:
    """Return a parser of the PyTorch benchmarks' options `--device`, `--threads`, `--rounds` and `--hidden`.

    Args:
        rounds: The default number of timing repetitions.
        hidden: The default widths of the network's hidden layers.
    """
    argument_parser = argparse.ArgumentParser(description=description)
    argument_parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    argument_parser.add_argument(
        "--threads", type=parse_positive_int, default=1, help="one by default, as in a worker"
    )
    argument_parser.add_argument("--rounds", type=parse_positive_int, default=rounds)
    argument_parser.add_argument(
        "--hidden", type=parse_positive_int, nargs=5, default=hidden, help="the hidden widths"
    )
    return argument_parser


def set_up_device(options: argparse.Namespace, title: str) -> torch.device:
    """Set PyTorch's thread count, print `title` and the hardware, and return the device that `options` names.

    Raises:
        SystemExit: The device is a CUDA GPU, and none is available.
    """
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit(
            f"Not measured: --device is {device}, but PyTorch finds no CUDA GPU. Use --device cpu."
        )
    torch.set_num_threads(options.threads)
    hardware = f"{describe_cpu()}, {options.threads} in use"
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    print(f"{title}\n  {hardware}; torch {torch.__version__}")
    return device


def synchronize_device(device: torch.device) -> None:
    """Block until `device` has finished its queued work. Do nothing unless it is a CUDA GPU."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
