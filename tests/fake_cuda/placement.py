"""CUDA's device placement rules, applied to every call into torch."""

from contextlib import nullcontext

import torch
from torch.overrides import TorchFunctionMode

from tests.fake_cuda.gpu import DEVICE, CudaRuleError, collect_tensors, get_storage

MATRIX_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "linear"}
# These functions act on the Python objects and compute nothing.
METADATA_FUNCTIONS = {
    "__set__",
    "_has_compatible_shallow_copy_type",
    "_parse_to",
    "device",
    "__repr__",
    "__format__",
}


def is_cuda(device):
    return str(device).startswith("cuda")


class Generator(torch.Generator):
    """A CPU generator that reports the device that was requested."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = DEVICE if is_cuda(device) else torch.device("cpu")

    @property
    def device(self):
        return self._device


class DevicePlacementMode(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in METADATA_FUNCTIONS:
            return function(*args, **kwargs)
        if name == "__get__":
            return self._get_attribute(function, args[0])
        if name in ("to", "cpu", "cuda"):
            return self._move_tensor(name, *args, **kwargs)

        tensors = collect_tensors([*args, *kwargs.values()])
        gpu_flags = [self._gpu.contains_tensor(tensor) for tensor in tensors]
        on_gpu = self._result_is_on_gpu(name, gpu_flags, args, kwargs)
        self._check_devices(name, on_gpu, tensors, gpu_flags, args, kwargs)
        if is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return self._call_function(on_gpu, function, *args, **kwargs)

    def _call_function(self, on_gpu, function, /, *args, **kwargs):
        with self._gpu.capture.record_operations() if on_gpu and self._gpu.capture else nullcontext():
            result = function(*args, **kwargs)
        for tensor in collect_tensors(result) if on_gpu else ():
            self._gpu.track_tensor(tensor)
        return result

    def _get_attribute(self, getter, tensor):
        on_gpu = self._gpu.contains_tensor(tensor)
        fake_attributes = {"device": DEVICE, "is_cuda": True, "is_cpu": False} if on_gpu else {}
        name = getattr(getter.__self__, "__name__", "")
        return (
            fake_attributes[name] if name in fake_attributes else self._call_function(on_gpu, getter, tensor)
        )

    def _move_tensor(self, name, tensor, /, *args, **kwargs):
        """Implement `to`, `cpu` and `cuda`. A move between the host and the GPU always copies."""
        was_on_gpu = self._gpu.contains_tensor(tensor)
        target = kwargs.pop("device", None) if name == "to" else name
        if args and isinstance(args[0], torch.Tensor):
            target, args = DEVICE if self._gpu.contains_tensor(args[0]) else "cpu", (args[0].dtype, *args[1:])
        elif args and not isinstance(args[0], torch.dtype):
            target, args = target or args[0], args[1:]
        on_gpu = was_on_gpu if target is None else is_cuda(target)
        if on_gpu != was_on_gpu:
            self._reject_during_capture("a copy between the host and the GPU")
        moved = self._call_function(was_on_gpu and on_gpu, tensor.to, "cpu", *args, **kwargs)
        if on_gpu != was_on_gpu and get_storage(moved) is get_storage(tensor):
            moved = moved.clone()
        return self._gpu.track_tensor(moved) if on_gpu else moved

    def _result_is_on_gpu(self, name, gpu_flags, args, kwargs):
        if kwargs.get("device") is not None:
            return is_cuda(kwargs["device"])
        if name in ("copy_", "__getitem__", "__setitem__", "expand_as"):
            return self._gpu.contains_tensor(args[0])
        return any(gpu_flags)

    def _check_devices(self, name, on_gpu, tensors, gpu_flags, args, kwargs):
        # A host tensor with no axes is passed by value, like a Python number.
        mismatched = [
            t
            for t, is_on_gpu in zip(tensors, gpu_flags, strict=True)
            if is_on_gpu != on_gpu and (t.dim() or not on_gpu)
        ]
        if mismatched and not self._allows_mixed_devices(name, on_gpu, args, kwargs):
            raise CudaRuleError(f"{name} expected all tensors on one device, but found cuda:0 and cpu")
        if mismatched or (on_gpu and name in ("tensor", "as_tensor")):
            self._reject_during_capture("a copy between the host and the GPU")
        if on_gpu and name in ("numpy", "__array__"):
            raise CudaRuleError("a cuda:0 tensor cannot be converted to numpy before .cpu()")
        if on_gpu and name == "tolist":
            self._reject_during_capture("a read-back")
        if on_gpu and name in MATRIX_PRODUCTS and not tensors[0].is_floating_point():
            raise CudaRuleError(f"{name} is not implemented for integers on CUDA")
        if (generator := kwargs.get("generator")) is not None:
            if is_cuda(generator.device) != on_gpu:
                raise CudaRuleError(f"{name} got a generator on {generator.device} for a tensor elsewhere")
            self._reject_during_capture("a draw from an unregistered generator")

    def _allows_mixed_devices(self, name, on_gpu, args, kwargs):
        if name in ("copy_", "expand_as") or kwargs.get("device") is not None:
            return True
        if name == "__getitem__":
            # Indices may be on the host, but a host tensor accepts no indices from the GPU.
            return on_gpu
        if name == "__setitem__":
            indices, values = collect_tensors(args[1]), collect_tensors(args[2])
            # Assigning to a slice is a copy. Assigning through index tensors is not.
            return not indices or (
                on_gpu and all(self._gpu.contains_tensor(v) or not v.dim() for v in values)
            )
        return False

    def _reject_during_capture(self, operation):
        if self._gpu.capture:
            raise CudaRuleError(f"{operation} is not permitted while a graph is being captured")
