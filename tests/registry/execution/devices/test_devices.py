"""Selection of GPUs for a run. PyTorch and nvidia-smi are fakes, so these tests need no GPU."""

import pytest

from tests.registry import toy
from tests.registry.hosts.servers import create_fake_gpus, create_fake_torch

TORCH_STAGE_BODY = "import torch\njob.policy('visible', {'cards': os.environ['CUDA_VISIBLE_DEVICES']})"
GRID = "grid = { seed = [1, 2] }"


def install_fake_gpu_host(lab, gpu_count, errors_by_uuid=None, cuda_version="13.0"):
    lab.env |= create_fake_gpus(lab.directory / "bin", gpu_count) | create_fake_torch(
        lab.directory / "site", errors_by_uuid or {}, cuda_version
    )


def list_statuses_and_devices(lab):
    return [tuple(row.values()) for row in lab.sql("SELECT status, device FROM attempts ORDER BY 2")]


@pytest.mark.parametrize(
    ("cuda", "cause"),
    [
        (None, "this build, 0.0, has no CUDA support"),
        ("13.0", "The driver is too old (PyTorch 0.0, built for"),
    ],
)
def test_the_default_device_falls_back_to_the_cpu_with_a_reason_if_torch_cannot_use_the_gpus(
    lab, cuda, cause
):
    install_fake_gpu_host(
        lab, 2, dict.fromkeys(["GPU-00aa", "GPU-11aa"], "The driver is too old.\nUpdate it."), cuda
    )
    study = toy.write_one_stage(lab, TORCH_STAGE_BODY, GRID)
    output = lab.ok("run", study)
    assert f"PyTorch cannot use cuda:0 (Fake H000), cuda:1 (Fake H100): {cause}" in output
    assert "Running on the CPU." in output
    assert list_statuses_and_devices(lab) == [("done", "cpu")] * 2
    assert "PyTorch" not in lab.ok("run", study)  # with no pending job, no GPU is probed


@pytest.mark.parametrize("device", ["cuda", "cuda:0", "GPU"])
def test_requesting_an_unusable_gpu_fails_before_any_write_and_the_suggestion_works(lab, device):
    install_fake_gpu_host(lab, 1, {"GPU-00aa": "no kernel image is available"})
    study = toy.write_one_stage(lab, TORCH_STAGE_BODY)
    refusal = lab.call("run", study, "--open", "--device", device)
    assert refusal.code == 2
    assert "no kernel image is available" in refusal.err and "--device cpu" in refusal.err
    assert not (lab.directory / ".sealbook").exists()
    lab.ok("run", study, "--open", "--device", "cpu")
    assert list_statuses_and_devices(lab) == [("done", "cpu")]


@pytest.mark.parametrize("options", [(), ("--device", "cuda")])
def test_an_unusable_gpu_is_skipped_unless_it_is_requested_by_index(lab, options):
    install_fake_gpu_host(lab, 2, {"GPU-00aa": "no kernel image is available"})
    study = toy.write_one_stage(lab, TORCH_STAGE_BODY, GRID)
    assert "--device cuda:1, or --device cpu" in lab.call("run", study, "--device", "cuda:0,cuda:1").err
    assert "Running on cuda:1." in lab.ok("run", study, *options)
    assert list_statuses_and_devices(lab) == [("done", "cuda:1")] * 2


def test_gpus_are_probed_for_a_study_that_runs_from_stored_source(lab):
    install_fake_gpu_host(lab, 1, {"GPU-00aa": "no kernel image is available"})
    later_stage = '[[stage]]\nname = "later"\nrun = "one.py:work"\nneeds = ["work"]'
    lab.ok("run", toy.write_one_stage(lab, TORCH_STAGE_BODY, more=later_stage), "--until", "work")
    (lab.directory / "one.toml").unlink()
    assert "Running on the CPU." in lab.ok("run", "one")


@pytest.mark.parametrize("body", ["pass", "if False:\n    import jax, torch"])
def test_a_study_that_does_not_compute_with_torch_keeps_the_gpu(lab, body):
    install_fake_gpu_host(lab, 1, {"GPU-00aa": "no kernel image is available"})
    assert "PyTorch" not in lab.ok("run", toy.write_one_stage(lab, body), "--device", "cuda")
    assert list_statuses_and_devices(lab) == [("done", "cuda:0")]


@pytest.mark.parametrize(
    ("environment", "expected_uuids", "expected_model"),
    [
        ({}, "GPU-00aa,GPU-11aa,GPU-22aa", "H000"),
        ({"CUDA_VISIBLE_DEVICES": "2,1"}, "GPU-22aa,GPU-11aa", "H200"),
    ],
)
def test_workers_select_gpus_by_uuid_so_the_recorded_gpu_is_the_one_used(
    lab, environment, expected_uuids, expected_model
):
    install_fake_gpu_host(lab, 3)
    lab.env |= environment
    lab.ok("run", toy.write_one_stage(lab, TORCH_STAGE_BODY), "--device", "cuda:0")
    assert lab.column("SELECT spec ->> 'cards' FROM policies") == [expected_uuids]
    assert lab.column("SELECT hardware FROM attempts") == [f"Fake {expected_model}"]


def test_a_failing_nvidia_smi_or_cuda_visible_devices_is_reported_as_the_cause(lab):
    install_fake_gpu_host(lab, 1)
    study = toy.write_one_stage(lab, "pass")
    lab.env["CUDA_VISIBLE_DEVICES"] = "3"
    assert 'CUDA_VISIBLE_DEVICES="3" names no GPU' in lab.call("run", study, "--device", "cuda").err
    assert 'Running on the CPU, because CUDA_VISIBLE_DEVICES="3"' in lab.ok("run", study)
    lab.env["CUDA_VISIBLE_DEVICES"] = ""
    assert "Running on" not in lab.ok("run", study)
    lab.write("bin/nvidia-smi", "#!/bin/sh\necho 'Driver/library version mismatch'\nexit 18\n")
    assert "Running on the CPU, because nvidia-smi failed: Driver/library" in lab.ok("run", study)
    refusal = lab.call("run", study, "--device", "cuda").err
    assert "version mismatch" in refusal and "--device cpu" in refusal


def test_a_job_that_fails_on_a_gpu_does_not_affect_the_next(lab):
    install_fake_gpu_host(lab, 1)
    body = """
        assert "POISONED" not in os.environ
        if job.params["seed"] == 1:
            os.environ["POISONED"] = "1"
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        """
    assert lab.call("run", toy.write_one_stage(lab, body, GRID)).code == 1
    assert lab.column("SELECT status FROM jobs ORDER BY job_id") == ["failed", "done"]
