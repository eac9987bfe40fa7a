"""Fake CUDA graphs. As on a GPU, a capture changes no tensor, and a graph keeps no tensor alive."""

import math
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.fake_cuda.gpu import CudaRuleError, collect_tensors, get_storage

aten = torch.ops.aten
CUBLAS_OPERATIONS = {aten.mm.default, aten.addmm.default, aten.bmm.default}


class Stream:
    """A synchronous stream. Each has a cuBLAS workspace, which graphs refer to by address."""

    def __init__(self, device=None):
        self.workspace = object()

    def wait_stream(self, other):
        pass


@dataclass(eq=False)
class Pool:
    """Memory that graphs share. It has the size of their largest peak, and is freed with the last graph."""

    graphs: weakref.WeakSet = field(default_factory=weakref.WeakSet)
    used: bool = False
    size: int = 0
    latest_outputs: list = field(default_factory=list)


class Block:
    """A weak reference to a storage that a graph uses."""

    def __init__(self, storage):
        self.storage = weakref.ref(storage)


@dataclass(frozen=True)
class Address:
    block: Block
    dtype: torch.dtype
    layout: tuple  # offset, shape and strides

    def view(self, temporaries):
        storage = self.block.storage()
        if storage is None and (storage := temporaries.get(self.block)) is None:
            raise CudaRuleError("a graph was replayed on a tensor that has been freed")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class Graph:
    def __init__(self, gpu):
        self._gpu, self._stream = gpu, None
        self._launches = []
        self._blocks = weakref.WeakKeyDictionary()

    @contextmanager
    def capture_launches(self, pool=None, stream=None):
        self._pool, self._stream = pool or Pool(), stream or Stream()
        if self._pool.used and not self._pool.graphs:
            raise CudaRuleError("this pool was freed with its last graph")
        self._pool.used, self._workspace = True, self._stream.workspace
        self._pool.graphs.add(self)
        gpu, earlier_peak = self._gpu, self._gpu.peak
        gpu.capture, gpu.peak = self, gpu.allocated
        try:
            yield
        finally:
            required_bytes = gpu.peak - gpu.allocated
            gpu.capture, gpu.peak = None, max(gpu.peak, earlier_peak)
        gpu.allocate(max(required_bytes - self._pool.size, 0), self._pool)
        self._pool.size = max(required_bytes, self._pool.size)
        gpu.graphs_captured += 1

    def record_operations(self):
        return _RecordingMode(self._gpu, self)

    def add_launch(self, function, args, kwargs, outputs=()):
        self._launches.append(
            (function, *tree_map_only(torch.Tensor, self._to_address, (args, kwargs, outputs)))
        )

    def replay(self):
        if self._workspace is not self._stream.workspace and any(
            f in CUBLAS_OPERATIONS for f, *_ in self._launches
        ):
            raise CudaRuleError("this graph's cuBLAS workspace was freed with another graph of its stream")
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for address in self._pool.latest_outputs:  # this graph may reuse their memory
                if address.block.storage() is not None and address.dtype.is_floating_point:
                    address.view({}).fill_(math.nan)
            self._pool.latest_outputs, temporaries = [], {}
            for function, args, kwargs, outputs in self._launches:
                args, kwargs = tree_map_only(
                    Address, lambda address: address.view(temporaries), (args, kwargs)
                )
                for address, result in zip(outputs, collect_tensors(function(*args, **kwargs)), strict=False):
                    if address.block.storage() is None:
                        temporaries[address.block] = result.untyped_storage()
                    else:
                        address.view({}).copy_(result)
                        self._pool.latest_outputs.append(address)

    def __del__(self):
        if self._stream:
            self._stream.workspace = object()  # pytorch/pytorch#193402

    def _to_address(self, tensor):
        if not self._gpu.contains_tensor(tensor):
            return tensor  # a host scalar, passed by value
        storage = get_storage(tensor)
        block = self._blocks.setdefault(storage, Block(storage))
        return Address(block, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))


class _RecordingMode(TorchDispatchMode):
    def __init__(self, gpu, graph):
        super().__init__()
        self._gpu, self._graph = gpu, graph

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and importing Dynamo takes as long as importing torch

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _is_read_back(operation, args):
            raise CudaRuleError(f"a read-back ({operation}) is not permitted while a graph is being captured")
        if operation._schema.is_mutable:
            self._graph.add_launch(operation, args, kwargs)
            return kwargs.get("out", args[0]) if operation._schema.returns else None
        result = operation(*args, **kwargs)  # only for its shape
        if new_tensors := [
            self._gpu.track_tensor(t) for t in collect_tensors(result) if not self._gpu.contains_tensor(t)
        ]:
            self._graph.add_launch(operation, args, kwargs, new_tensors)
        return result


def _is_read_back(operation, args):
    if operation is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in collect_tensors(args[1]))
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operation.tags)
