"""A program that tests PyTorch on `cuda:0`. On failure it prints the cause and exits with 1.

It runs only as a subprocess, so that Sealbook's main process never loads PyTorch or holds a GPU.
"""

import sys
from importlib import import_module


def find_torch_failure() -> str | None:
    """Multiply two small matrices on `cuda:0`, and return why that failed, or None if it succeeded."""
    try:
        torch = import_module("torch")
    except Exception as error:
        return f"it cannot be imported ({error})"
    try:
        # The driver can accept a GPU for which this build has no kernels, so a kernel must actually run.
        square = torch.ones(8, 8, device="cuda:0")
        (square @ square).sum().item()
    except Exception as error:
        if torch.version.cuda is None:
            return f"this build, {torch.__version__}, has no CUDA support"
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        return f"{first_line} (PyTorch {torch.__version__}, built for CUDA {torch.version.cuda})"
    return None


if __name__ == "__main__":
    if cause := find_torch_failure():
        print(cause)
        sys.exit(1)
