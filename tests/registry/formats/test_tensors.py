import gc
from unittest import mock

import pytest
import safetensors.torch
import torch

from registry import InputError
from registry.formats import conversion
from registry.formats.array_file import CHUNK_BYTES
from registry.formats.arrays import decode_arrays, encode_arrays, to_numeric_or_string_array
from registry.formats.tensors import as_tensors, to_numpy_compatible
from registry.store.store import Store
from tests.fake_cuda import T4
from tests.fake_cuda.runtime import simulate_gpu
from tests.registry import projects


def round_trip_tensors(values):
    return as_tensors(decode_arrays(encode_arrays(values)), torch)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_bit_pattern_of_a_narrow_float_round_trips_and_safetensors_reads_it(dtype):
    bits = torch.arange(-(2**15), 2**15).short()
    weights = {
        "all": bits.view(dtype),
        "turned": bits.view(dtype).reshape(4, -1).T,
        "one": bits.view(dtype)[7],
    }
    for decoded in (round_trip_tensors(weights), safetensors.torch.load(encode_arrays(weights))):
        for name, tensor in weights.items():
            assert (decoded[name].dtype, decoded[name].shape) == (dtype, tensor.shape)
            assert torch.equal(decoded[name].flatten().view(torch.int8), tensor.flatten().view(torch.int8))


def test_bfloat16_scores_are_taken_as_float32():
    assert to_numeric_or_string_array(
        "scores", torch.tensor([0.5, 3], dtype=torch.bfloat16, requires_grad=True)
    ).tolist() == [
        0.5,
        3,
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adafactor])
def test_training_resumes_bit_for_bit(kind, dtype):
    def create_training_state(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).to(dtype)
        optimiser = kind(model.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimiser, [1, 4])
        return {"model": model, "optimiser": optimiser, "schedule": schedule}

    def train_steps(model, optimiser, schedule):
        for _ in range(3):
            optimiser.zero_grad()
            model(torch.randn(8, 3, dtype=dtype)).exp().sum().backward()
            optimiser.step()
            schedule.step()
        return encode_arrays(model.state_dict()), encode_arrays(optimiser.state_dict())

    first, second = create_training_state(0), create_training_state(1)
    train_steps(**first)
    decoded = round_trip_tensors(
        {name: part.state_dict() for name, part in first.items()} | {"rng": torch.get_rng_state()}
    )
    expected = train_steps(**first)
    for name, part in second.items():
        part.load_state_dict(decoded[name])
    torch.set_rng_state(decoded["rng"])
    assert train_steps(**second) == expected


def test_a_later_stage_loads_the_weights_and_the_optimiser(lab, inline_jobs):
    setup_code = """
        import torch
        model = torch.nn.Linear(2, 2).bfloat16()
        optimiser = torch.optim.Adam(model.parameters())
        """
    train = """
        model(torch.ones(2).bfloat16()).sum().backward()
        optimiser.step()
        job.checkpoint("final", model.state_dict(), epoch=torch.tensor(1), seed=torch.tensor([7.0]))
        job.save("optimiser", optimiser.state_dict())
        value = model.weight.sum() + optimiser.state[model.bias]["exp_avg"].sum()
        """
    evaluate = """
        from registry.formats.tensors import as_tensors
        model.load_state_dict(as_tensors(job.input("train").weights("final"), torch))
        optimiser.load_state_dict(as_tensors(job.input("train").load("optimiser"), torch))
        value = model.weight.sum() + optimiser.state[model.bias]["exp_avg"].sum()
        """
    projects.write_project(lab, setup_code + train, setup_code + evaluate).ok("run", "p.toml", "--open")
    assert lab.column("SELECT estimate FROM results") == projects.list_logged_values(lab)
    assert lab.sql("SELECT epoch, seed FROM checkpoints") == [{"epoch": 1, "seed": 7}]
    lab.ok("audit")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gpu_tensor_is_copied_to_the_host_in_chunks(dtype):
    def build_state(device):
        return {"w": weights.to(device).requires_grad_().T, "more": {"step": torch.ones((), device=device)}}

    weights, fetched = torch.randn(1000, 2000).to(dtype), []
    expected = encode_arrays(build_state("cpu"))
    with (
        simulate_gpu(**T4),
        mock.patch.object(
            conversion, "to_numpy_compatible", lambda t: fetched.append(t) or to_numpy_compatible(t)
        ),
    ):
        assert encode_arrays(build_state("cuda")) == expected
        sizes = [tensor.nbytes for tensor in fetched if isinstance(tensor, torch.Tensor) and tensor.is_cuda]
    assert sum(sizes) == weights.nbytes + 4 and max(sizes) <= CHUNK_BYTES


@pytest.mark.parametrize(
    "create_tensor", [lambda: torch.ones(2, device="meta"), lambda: torch.eye(2).to_sparse()]
)
def test_a_tensor_without_plain_values_is_refused(create_tensor):
    with pytest.raises(InputError, match='"w" is not an array'):
        encode_arrays({"w": create_tensor()})


def test_mapped_tensors_stay_writable_after_their_siblings_are_garbage_collected(tmp_path):
    store = Store(str(tmp_path))
    digest = store.put(
        encode_arrays({"a": torch.ones(1), "w": torch.ones(1501, 1501), "b": torch.ones(3).bfloat16()})
    )
    weights = as_tensors(decode_arrays(store.get_buffer(digest)), torch)["w"]
    gc.collect()
    assert (weights.mul_(2) @ torch.ones(1501)).tolist() == [3002] * 1501
    assert not store.verify_files([digest])
