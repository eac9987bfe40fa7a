"""Patches that replace `torch.cuda` with the fake GPU."""

import os
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from tests.fake_cuda.gpu import CudaRuleError, FakeGpu, collect_tensors
from tests.fake_cuda.graphs import Graph, Pool, Stream
from tests.fake_cuda.placement import DevicePlacementMode, Generator


@contextmanager
def simulate_gpu(name, capability, **options):
    """Provide a fake GPU to this thread and to the threads that start in the block. Yield the `FakeGpu`."""
    gpu = FakeGpu(name, tuple(capability), **options)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **_build_cuda_patches(gpu)))
        stack.enter_context(mock.patch.multiple(torch.accelerator, **_build_accelerator_patches(gpu)))
        stack.enter_context(mock.patch.object(torch, "Generator", Generator))
        stack.enter_context(_patch_new_threads(gpu))
        if os.environ.get("TRITON_INTERPRET") == "1":
            stack.enter_context(_patch_kernel_launches(gpu))
        stack.enter_context(DevicePlacementMode(gpu))
        yield gpu


def _build_cuda_patches(gpu):
    def synchronize(device=None):
        if gpu.capture:
            raise CudaRuleError("synchronizing is not permitted while a graph is being captured")

    class CUDAGraph(Graph):
        def __init__(self):
            super().__init__(gpu)

    default_stream = Stream()
    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "device": lambda device: nullcontext(),
        "get_device_name": lambda device=None: gpu.name,
        "get_device_capability": lambda device=None: gpu.capability,
        "mem_get_info": lambda device=None: (gpu.memory - gpu.allocated, gpu.memory),
        "empty_cache": lambda: None,
        "synchronize": synchronize,
        "Stream": Stream,
        "current_stream": lambda device=None: default_stream,
        "stream": lambda stream: nullcontext(),
        "CUDAGraph": CUDAGraph,
        "graph": Graph.capture_launches,
        "graph_pool_handle": Pool,
        "is_current_stream_capturing": lambda: gpu.capture is not None,
    }


def _build_accelerator_patches(gpu):
    stream = SimpleNamespace(is_capturing=lambda: gpu.capture is not None)
    return {"synchronize": torch.cuda.synchronize, "current_stream": lambda device=None: stream}


def _patch_new_threads(gpu):
    original_run = threading.Thread.run

    def run_with_gpu(thread):
        with DevicePlacementMode(gpu):
            original_run(thread)

    return mock.patch.object(threading.Thread, "run", run_with_gpu)


@contextmanager
def _patch_kernel_launches(gpu):
    from triton.runtime.interpreter import GridExecutor

    from tests.fake_cuda.interpreter import speed_up_interpreter

    interpret = GridExecutor.__call__

    def launch_kernel(kernel, *args, **kwargs):
        if not all(map(gpu.contains_tensor, collect_tensors([args, kwargs]))):
            raise CudaRuleError("a Triton kernel received a tensor on the host")
        with torch._C.DisableTorchFunction():
            if gpu.capture:
                gpu.capture.add_launch(partial(interpret, kernel), args, kwargs)
            else:
                interpret(kernel, *args, **kwargs)

    with speed_up_interpreter(), mock.patch.object(GridExecutor, "__call__", launch_kernel):
        yield
