from types import SimpleNamespace

from analyses.layerdrop.stages.findings import ResultCollector
from analyses.layerdrop.stages.states import State


def test_a_state_with_fewer_bins_is_not_reported_as_diverged():
    runs = [
        SimpleNamespace(params={"arm": "residual", "seed": seed}, status=status)
        for seed, status in ((1, "done"), (2, "done"), (3, "diverged"))
    ]
    notes = {}
    job = SimpleNamespace(params={}, inputs={"train": runs}.get)
    job.result = lambda name, by_seed, labels, predicted, note: notes.update({labels["bin"]: note})
    findings = ResultCollector(job, endpoints=["final"])
    for seed, index in ((1, 0), (1, 1), (2, 0)):
        findings.add_value(State("residual", seed, "final"), "weight", 0.5, bin=index)
    findings.write_results()
    assert notes[1] == "seed 2: this state has no such value; seed 3: no finished run of residual"
