"""The three studies, shortened, with `--device cuda` on a fake GPU, from registration to a clean audit."""

import json

import pytest

from tests.fake_cuda import H100, T4, create_fake_gpu_environment
from tests.lab import Lab
from tests.runners.earlyexit import test_study as earlyexit
from tests.runners.earlyexit.samples import save_model, write_csv
from tests.runners.halfdrop.test_study import build_set_options

pytestmark = pytest.mark.usefixtures("one_core")

HIDDEN = "hidden=[16, 14, 12, 10, 8]"
LAYERDROP = """
name = "short"
extends = "layerdrop-digits"
without = ["tune", "rates"]

[[stage]]
name = "train"
needs = []
grid = { arm = ["residual", "unit_dropout", "sd_constant", "sd_decreasing"], seed = [1] }
params.hidden = [16, 14, 12, 10, 8]
params.epochs = 1
params.batch = 128
params.rates = { residual = 0.1, unit_dropout = 0.1, sd_constant = 0.1, sd_decreasing = 0.1 }
together = 4

[[stage]]
name = "probe"
params = { images = 8 }

[[stage]]
name = "resilience"
params = { rounds = 20 }

[[stage]]
name = "latency"
params = { passes = 1, single_images = 2, arms = ["sd_decreasing"] }

[[stage]]
name = "speed"
params = { arms = ["sd_decreasing"] }
"""


def run_on_fake_gpu(gpu_spec, lab, *arguments):
    """Run and open a study on the GPU in `gpu_spec`, check its audit, and return the run's stderr."""
    lab.env |= create_fake_gpu_environment(lab.directory / "bin", gpu_spec)
    result = lab.call("run", *arguments, "--device", "cuda", "--open")
    assert result.code == 0 and ": clean" in result.out, result.text
    attempts = lab.sql("SELECT DISTINCT status, device, hardware FROM attempts")
    assert attempts == [{"status": "done", "device": "cuda:0", "hardware": gpu_spec["name"]}]
    lab.ok("audit")
    verdicts = lab.column("SELECT verdict FROM claims")
    assert verdicts and "incomplete" not in verdicts
    return result.err


def read_stage_engines(lab):
    return dict(row.values() for row in lab.sql("SELECT stage, engine FROM jobs WHERE engine IS NOT NULL"))


def test_layerdrop_on_the_triton_kernels(lab):
    pytest.importorskip("triton")
    stderr = run_on_fake_gpu(H100, lab, lab.write("short.toml", LAYERDROP))
    assert "falling back from" not in stderr
    assert read_stage_engines(lab) == {"train": "triton-cohort", "latency": "triton-router"}
    assert lab.column("SELECT value FROM metrics WHERE name = 'near_ties'") == [0, 0, 0]


def test_halfdrop_on_a_gpu_without_tf32_and_with_too_little_memory_for_the_cohort(lab, tmp_path):
    overrides = build_set_options(
        *(f"{stage}.{setting}" for stage in ("pilot", "train") for setting in (HIDDEN, "batch=128")),
        *("train.epochs=2", "train.seed=[201]", "train.together=16", "time.steps=2", "time.passes=1"),
    )
    stderr = run_on_fake_gpu(T4 | {"memory": 4e6}, lab, "halfdrop-digits", *overrides)
    assert stderr.count("falling back from triton-cohort to cuda-graph, because it needs TF32") == 1
    assert "ran out of memory with 16 runs" in stderr
    assert read_stage_engines(lab) == dict.fromkeys(["pilot", "train", "time"], "cuda-graph")

    cpu_lab = Lab(tmp_path / "cpu")
    cpu_lab.ok("run", "halfdrop-digits", *overrides, "--until", "train", "--device", "cpu")
    query = """SELECT arm, name, step, value FROM metrics
        WHERE stage = 'train' AND kind = 'finite' AND name NOT LIKE '%seconds' ORDER BY 1, 2, 3"""
    actual, expected = (
        [tuple(row.values()) for row in source_lab.sql(query)] for source_lab in (lab, cpu_lab)
    )
    assert [row[:3] for row in actual] == [row[:3] for row in expected]
    assert [row[3] for row in actual] == pytest.approx([row[3] for row in expected], rel=1e-3, abs=1e-5)


def test_earlyexit_runs_with_no_near_ties(lab):
    model = json.dumps(str(save_model(lab.directory / "llama", num_hidden_layers=4)))
    protocol = lab.write("tiny.toml", earlyexit.PROTOCOL.format(model=model))
    data = write_csv(lab.directory / "a.csv", earlyexit.ROWS)
    run_on_fake_gpu(T4, lab, protocol, "--data", data, *build_set_options("nominate.passes=1"))
    assert lab.column("SELECT value FROM metrics WHERE name = 'near_ties'") == [0, 0]
