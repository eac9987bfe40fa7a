"""With a faulty kernel in a copy of the runners, the fallback engine trains correctly on a fake GPU."""

import os
import shutil

import numpy as np
import pytest
import torch

import registry
from runners.depth.engines import self_test
from runners.depth.inference.verification import verify_tiled_network
from tests.fake_cuda import H100, ROOT, create_fake_gpu_environment
from tests.lab import Lab
from tests.runners.test_on_fake_cuda import LAYERDROP

pytest.importorskip("triton")

pytestmark = pytest.mark.usefixtures("one_core")

WRONG_KERNEL = ("engines/kernels.py", "w - rate * v,", "w - 1.1 * rate * v,")
RAISING_KERNEL = (
    "engines/kernels.py",
    "z -= tl.max(z, 1)[:, None]",
    "tl.static_assert(WIDTH < 0, 'planted')",
)
WRONG_GRAPH = ("engines/graph.py", "nesterov=False", "nesterov=True")


def create_faulty_environment(directory, *faults, gpu_spec=H100):
    """Return environment variables that give a process a fake GPU and a copy of the runners with `faults`."""
    variables = create_fake_gpu_environment(directory / "bin", gpu_spec)
    copy = shutil.copytree(ROOT / "runners", directory / "edited" / "runners")
    for file, original, replacement in faults:
        path = copy / "depth" / file
        assert path.read_text().count(original) == 1
        path.write_text(path.read_text().replace(original, replacement))
    return variables | {"PYTHONPATH": f"{copy.parent}{os.pathsep}{variables['PYTHONPATH']}"}


def build_training_command(lab, device):
    """Return the CLI arguments that train two groups in one worker."""
    arguments = ["--until", "train", "--set", "train.together=3", "--max-jobs", 1, "--device", device]
    return ["run", lab.write("short.toml", LAYERDROP), *arguments]


def read_final_weights(lab):
    hashes = lab.column("SELECT sha256 FROM checkpoints WHERE endpoint = 'final' ORDER BY arm")
    with registry.connect(lab.db) as reader:
        return [np.concatenate([a.ravel() for a in reader.arrays(h).values()]) for h in hashes]


@pytest.fixture(scope="module")
def reference_weights(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("cpu"))
    lab.ok(*build_training_command(lab, "cpu"))
    return read_final_weights(lab)


@pytest.mark.parametrize(
    ("faults", "engine", "causes"),
    [
        (
            [WRONG_KERNEL],
            "cuda-graph",
            ["triton-cohort to cuda-graph, because its self-test gave wrong numbers"],
        ),
        (
            [RAISING_KERNEL, WRONG_GRAPH],
            "reference",
            [
                "triton-cohort to cuda-graph, because its self-test raised",
                "cuda-graph to reference, because its self-test gave wrong",
            ],
        ),
    ],
)
def test_the_fallback_engine_reaches_the_reference_weights(lab, reference_weights, faults, engine, causes):
    lab.env |= create_faulty_environment(lab.directory, *faults)
    with lab.spawn(*build_training_command(lab, "cuda")) as process:
        output = process.stdout.read()
    assert process.returncode == 0, output
    assert [output.count(cause) for cause in causes] == [1] * output.count("falling back from")
    assert lab.column("SELECT engine FROM attempts") == [engine] * 4
    np.testing.assert_allclose(read_final_weights(lab), reference_weights, atol=1e-5)


def test_a_router_kernel_that_omits_its_bias_fails_its_self_test(tmp_path, monkeypatch):
    mutation = ("inference/kernels.py", "total += tl.load(bias + n, n < live, 0.0)", "pass")
    for name, value in create_faulty_environment(tmp_path, mutation).items():
        monkeypatch.setenv(name, value)
    assert "gave wrong numbers: a logit is off by" in self_test.run_self_test(
        verify_tiled_network, torch.device("cuda:0")
    )
