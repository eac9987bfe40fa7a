"""The fake GPU rejects what a real GPU would, including bugs injected into the real code."""

import inspect
import textwrap

import pytest
import torch

from runners.depth.engines import graph
from runners.depth.model import Network
from runners.depth.training import streams
from tests.fake_cuda.gpu import CudaRuleError
from tests.runners.depth.training.cohorts import train_cohort

MUTATIONS = {
    "a tensor left on the host": (
        graph._GraphTrainer.__init__,
        "template.copy(device)",
        "template.copy()",
        "one device",
    ),
    "numpy on the device": (Network.to_arrays, 'self.copy("cpu")', "self.copy()", "converted to numpy"),
    "a read-back in a capture": (
        graph._GraphTrainer._run_forward_pass,
        "gains[layer]",
        "gains[layer].item()",
        "read-back",
    ),
    "a generator on the host": (
        streams.create_unit_dropout,
        "Generator(device)",
        "Generator()",
        "generator on cpu",
    ),
}


def mutate_function(monkeypatch, function, original, replacement):
    source, namespace = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(original) == 1
    exec(source.replace(original, replacement), function.__globals__, namespace)
    monkeypatch.setattr(function, "__code__", namespace[function.__name__].__code__)


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_an_injected_bug_fails_on_the_gpu_and_passes_on_a_cpu(fake_gpu, monkeypatch, mutation):
    def train_and_save(device):
        train_cohort(graph.GraphEngine, device, runs=3, epochs=1).engine.get_network(0).to_arrays()

    *edit, message = MUTATIONS[mutation]
    train_and_save("cuda:0")
    mutate_function(monkeypatch, *edit)
    train_and_save("cpu")
    with pytest.raises(CudaRuleError, match=message):
        train_and_save("cuda:0")


def capture_graph(step, **options):
    cuda_graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(cuda_graph, **options):
        output = step()
    return cuda_graph, output


def test_a_capture_changes_nothing_and_each_replay_reads_its_inputs_anew(fake_gpu):
    total, step = torch.zeros(2, device="cuda"), torch.ones(2, device="cuda")
    cuda_graph, doubled = capture_graph(lambda: 2 * total.add_(step + 1))
    assert total.tolist() == [0, 0]
    cuda_graph.replay()
    step.fill_(10)
    cuda_graph.replay()
    assert (total.tolist(), doubled.tolist()) == ([13, 13], [26, 26])


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: bool(x[0]),
        lambda x: x[x > 0],
        lambda x: x.copy_(torch.ones(2)),
        lambda x: torch.tensor([1.0], device="cuda"),
        lambda x: x.uniform_(generator=torch.Generator("cuda")),
    ],
)
def test_a_capture_rejects_operations_that_involve_the_host(fake_gpu, step):
    x = torch.ones(2, device="cuda")
    step(x)
    with pytest.raises(CudaRuleError, match="being captured"):
        capture_graph(lambda: step(x))


def test_a_graph_does_not_keep_its_inputs_alive(fake_gpu):
    inputs = [torch.ones(2, device="cuda")]
    cuda_graph, _ = capture_graph(lambda: inputs[0] + 1)
    inputs.clear()
    with pytest.raises(CudaRuleError, match="has been freed"):
        cuda_graph.replay()


def test_destroying_a_graph_invalidates_the_cublas_workspace_of_its_stream(fake_gpu):
    x, stream = torch.ones(2, 2, device="cuda"), torch.cuda.Stream()
    graphs = [capture_graph(lambda: x @ x, stream=stream)[0] for _ in range(2)]
    graphs[0].replay()
    graphs.pop()
    with pytest.raises(CudaRuleError, match="workspace"):
        graphs[0].replay()


def test_a_replay_may_overwrite_the_output_of_another_graph_in_its_pool(fake_gpu):
    x, pool = torch.ones(2, device="cuda"), torch.cuda.graph_pool_handle()
    (first, output), (second, _) = (capture_graph(lambda: x + 1, pool=pool) for _ in range(2))
    first.replay()
    assert output.tolist() == [2, 2]
    second.replay()
    assert output.isnan().all()


def test_memory_is_counted_once_for_all_views_and_runs_out(fake_gpu):
    fake_gpu.memory = 1000
    view = torch.zeros(200, device="cuda")[:1]
    with pytest.raises(torch.OutOfMemoryError):
        torch.zeros(200).to("cuda")
    del view
    assert torch.zeros(200).to("cuda").is_cuda
    assert (fake_gpu.allocated, fake_gpu.peak) == (0, 800)
