"""The fake GPU's state: which tensors are on it, and how much of its memory they use."""

import threading
import weakref
from dataclasses import dataclass, field

import torch

DEVICE = torch.device("cuda:0")
_SEQUENCES, _CONTAINERS = (list, tuple), (list, tuple, dict)


class CudaRuleError(RuntimeError):
    """An operation that a real GPU would reject, or for which it would return undefined values."""


@dataclass
class FakeGpu:
    name: str
    capability: tuple[int, int]
    memory: float = 80e9
    allocated: int = 0
    peak: int = 0
    capture: object = None  # the graph that is being captured
    graphs_captured: int = 0
    _storages: weakref.WeakSet = field(default_factory=weakref.WeakSet)
    _allocation_lock: threading.RLock = field(default_factory=threading.RLock)

    def contains_tensor(self, tensor):
        return get_storage(tensor) in self._storages

    def track_tensor(self, tensor):
        """Record that `tensor`, and so every view of it, is on the GPU. Return `tensor`."""
        if (storage := get_storage(tensor)) not in self._storages:
            self.allocate(storage.nbytes(), storage)
            self._storages.add(storage)
        return tensor

    def allocate(self, size, owner):
        """Allocate `size` bytes until `owner` is garbage-collected."""
        with self._allocation_lock:
            if self.allocated + size > self.memory:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
            self.allocated += size
            self.peak = max(self.peak, self.allocated)
        weakref.finalize(owner, self._free, size)

    def _free(self, size):
        with self._allocation_lock:
            self.allocated -= size


def get_storage(tensor):
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # as inside torch.func.jvp
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return tensor.untyped_storage()


def collect_tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    tensors = []
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, _SEQUENCES) else ():
        if isinstance(item, _CONTAINERS):
            tensors += collect_tensors(item)
        elif isinstance(item, torch.Tensor):
            tensors.append(item)
    return tensors
