"""The benchmarks still run, at a toy size. Their speed is not tested."""

import pytest
import torch

from benchmarks import cpu_training, gpu_training, overhead, router, static_mask, sweep

TOY = ["--device", "cpu", "--rounds", "1", "--hidden", "9", "8", "7", "6", "5"]
TOY += ["--threads", str(torch.get_num_threads())]  # leave the other tests' setting as it is


@pytest.mark.parametrize(
    ("benchmark", "options", "ratios"),
    [
        (cpu_training, [], 1),
        (gpu_training, ["--runs", "5", "--steps", "2"], 2),
        (sweep, ["--images", "20"], 1),
        (static_mask, ["--images", "20"], 2),
        (router, ["--images", "20"], 1),
    ],
)
def test_a_benchmark_checks_its_results_and_prints_its_ratios(capsys, benchmark, options, ratios):
    benchmark.main([*TOY, *options])
    output = capsys.readouterr().out
    assert output.count("largest relative gap") == output.count("in 1 rounds") == ratios


def test_a_wrong_sweep_is_caught(monkeypatch):
    original_sweep = sweep.compute_all_mask_logits
    monkeypatch.setattr(
        sweep, "compute_all_mask_logits", lambda *arguments: original_sweep(*arguments).flip(0)
    )
    with pytest.raises(SystemExit, match="disagree"):
        sweep.main([*TOY, "--images", "20"])


def test_the_overhead_counts_a_cohorts_time_once_and_sums_to_the_wall_time(lab):
    options = ["--until", "pilot", "--set", "pilot.hidden=[9, 8, 7, 6, 5]"]
    pilot, rest, total = overhead.measure_stage_times(lab.db, "halfdrop-digits", options)
    jobs = lab.sql("SELECT seconds FROM jobs WHERE stage = 'pilot'")
    training_times = lab.sql(
        "SELECT max(value) AS seconds FROM metrics WHERE name = 'training_seconds' GROUP BY job_id"
    )
    assert len(jobs) == len(training_times) == 2
    assert (pilot.seconds, pilot.steps) == pytest.approx(
        (jobs[0]["seconds"], training_times[0]["seconds"]), rel=0.05
    )
    assert 0 < rest.seconds == pytest.approx(total.seconds - pilot.seconds)
    assert total.overhead_share == pytest.approx(1 - pilot.steps / total.seconds)

    with pytest.raises(SystemExit, match="already exists"):
        overhead.main(["halfdrop-digits", "--keep", str(lab.directory)])
