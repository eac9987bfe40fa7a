"""Converts between torch tensors and NumPy arrays, without importing torch.

NumPy supports bfloat16 and float8 only through the `ml_dtypes` package, whose dtypes torch does not accept.
Arrays of those types are therefore reinterpreted as integers of the same width during the conversion.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

# By their codes in a safetensors file. torch and `ml_dtypes` give them the same names.
NARROW_FLOATS = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


def get_narrow_float_dtype(name: str) -> np.dtype[Any]:
    """Return the NumPy dtype of the `ml_dtypes` float called `name`, such as "bfloat16"."""
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def is_narrow_float(dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` is bfloat16 or one of the float8 types in `NARROW_FLOATS`."""
    return dtype.type.__name__ in NARROW_FLOATS.values()


def is_on_device(value: Any) -> bool:
    """Return whether `value` is a dense torch tensor whose data is outside host memory, as on a GPU."""
    if not hasattr(value, "detach") or getattr(value, "is_cpu", True):
        return False
    return str(value.layout) == "torch.strided" and not (
        value.is_meta or value.is_nested or value.is_quantized
    )


def to_numpy_compatible(value: Any) -> Any:
    """Move a torch tensor to the CPU in a form that `np.asarray` accepts. Other values are unchanged."""
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    if (name := str(getattr(tensor, "dtype", "")).removeprefix("torch.")) not in NARROW_FLOATS.values():
        return tensor
    empty = tensor.new_empty(0)
    integers = empty.short() if tensor.element_size() == 2 else empty.char()
    return tensor.view(integers.dtype).numpy().view(get_narrow_float_dtype(name))


def as_tensors(stored: Any, torch: ModuleType) -> Any:
    """Convert the numeric arrays in `stored`, at any depth, to torch tensors with the same dtype and bits.

    For example, `model.load_state_dict(as_tensors(run.weights("final"), torch))`.

    Args:
        stored: An array, or dicts, lists and tuples that contain arrays.
        torch: The `torch` module, which Sealbook's API never imports itself.

    Returns:
        The same structure, with tensors that share the arrays' memory. Other values, such as text, are
        unchanged.
    """
    if isinstance(stored, Mapping):
        return {key: as_tensors(value, torch) for key, value in stored.items()}
    if isinstance(stored, list | tuple):
        items = [as_tensors(item, torch) for item in stored]
        return items if isinstance(stored, list) else tuple(items)
    if not isinstance(stored, np.ndarray):
        return stored
    if is_narrow_float(stored.dtype):
        return torch.from_numpy(stored.view(f"i{stored.itemsize}")).view(getattr(torch, stored.dtype.name))
    return torch.from_numpy(stored) if stored.dtype.kind in "biuf" else stored
