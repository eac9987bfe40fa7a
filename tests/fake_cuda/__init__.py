"""A fake CUDA GPU, so that the GPU code paths compute real values on a machine with no GPU.

Tensors stay on the CPU. Those that were moved to "cuda:0" report that device and obey CUDA's rules:

- `gpu.py` tracks the tensors on the GPU and raises out-of-memory errors.
- `placement.py` rejects what CUDA rejects: mixed devices, NumPy on the device, a generator of another device.
- `graphs.py` captures without running, replays, and rejects a read-back or a replay on freed memory.
- `runtime.py` patches `torch.cuda` with these, and sends Triton's kernels to its interpreter.
- `interpreter.py` makes that interpreter faster.

It does not simulate speed, TF32, races between streams, compiled kernels, or a second GPU.
"""

import json
import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
STARTUP = ROOT / "tests" / "startup"

# The T4 has no TF32, so it trains on CUDA graphs. The H100 uses the Triton kernels, which are slow in the
# interpreter.
T4 = {"name": "Pretend T4", "capability": (7, 5)}
H100 = {"name": "Pretend H100", "capability": (9, 0)}


def create_fake_gpu_environment(directory, gpu_spec):
    """Write a fake `nvidia-smi` and a `sitecustomize.py` to `directory`.

    Return the environment variables with which `nvidia-smi` lists the GPU in `gpu_spec` and every new Python
    process simulates it.
    """
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "nvidia-smi").write_text(
        "#!/bin/sh\n"
        f"case $1 in *driver_version*) echo 0.0 ;; *) echo '0, GPU-0000, {gpu_spec['name']}' ;; esac\n"
    )
    (directory / "nvidia-smi").chmod(0o755)
    (directory / "sitecustomize.py").write_text(
        (STARTUP / "sitecustomize.py").read_text()  # shadowed by the new file
        + "from tests.fake_cuda.runtime import simulate_gpu\n"
        f"gpu_context = simulate_gpu(**{json.dumps(gpu_spec)})\n"
        "gpu_context.__enter__()\n"
    )
    return {
        "PATH": f"{directory}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{directory}{os.pathsep}{ROOT}",
        "TRITON_INTERPRET": str(int(tuple(gpu_spec["capability"]) >= (8, 0))),
    }
