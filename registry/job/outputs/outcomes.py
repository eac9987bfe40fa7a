"""Validates and stores a classifier's per-example predictions, and records metrics computed from them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from registry import limits
from registry.errors import InputError, suggest_name
from registry.formats import arrays
from registry.job import files, kinds
from registry.job.running import RunningJob
from registry.stats.outcomes import MASK_BITS, Reference, compute_mask_metrics, compute_policy_metrics


def record_mask_outcomes(
    job_state: RunningJob,
    split: str,
    state: Mapping[str, Any],
    scope: str,
    arguments: Mapping[str, ArrayLike | None],
    reference: Reference | None,
) -> None:
    """Store a network's predictions under several masks, and record their metrics per mask and per class.

    This implements `Job.mask_outcomes`. A mask is an integer whose bits select the parts of the network that
    run.

    Args:
        state: The columns "arm", "seed" and "endpoint", which identify the evaluated model.
        scope: What a mask's bits select, as a key of `MASK_BITS`.
        arguments: The arrays "masks", "labels", "predictions", "ce" (cross-entropy) and "macs" (operation
            counts). The last two may be None.
        reference: The predictions of a baseline to compare with.
    """
    key_columns = _build_key_columns(job_state, split, state, reference)
    limits.validate_text("scope", scope)
    if scope not in MASK_BITS:
        raise InputError(f'There is no scope "{scope}". {suggest_name(scope, MASK_BITS)}')
    masks = _validate_integer_array("masks", arguments["masks"], None, 0).astype(np.int64)
    if masks.max() >= 2 ** MASK_BITS[scope]:
        raise InputError.quoting(
            "Mask", f" {masks.max()}", f' does not fit the {MASK_BITS[scope]} bits of scope "{scope}".'
        )
    example_arrays = _build_example_arrays(arguments, reference, (len(masks),)) | {"masks": masks}
    macs = (
        [None] * len(masks)
        if arguments["macs"] is None
        else _validate_integer_array("macs", arguments["macs"], masks.shape, 0)
    )

    key_columns |= {"scope": scope, "arrays_sha256": files.store_arrays(job_state, example_arrays)}
    macs_by_mask = {mask: None if n is None else int(n) for mask, n in zip(masks.tolist(), macs, strict=True)}
    for kind, figures in zip(
        (kinds.MASK_OUTCOME, kinds.CLASS_OUTCOME), compute_mask_metrics(example_arrays, scope), strict=True
    ):
        job_state.add(kind, (key_columns | row | {"macs": macs_by_mask[row["mask"]]} for row in figures))


def record_policy_outcome(
    job_state: RunningJob,
    name: str,
    split: str,
    state: Mapping[str, Any],
    arguments: Mapping[str, ArrayLike | None],
    reference: Reference | None,
    extra: Mapping[str, Any] | None,
) -> None:
    """Store a classifier's per-example predictions, and record one row of metrics computed from them.

    This implements `Job.policy_outcome`.

    Args:
        name: The name of the policy (a choice, such as a threshold) that produced the predictions.
        state: The columns "arm", "seed" and "endpoint", which identify the evaluated model.
        arguments: The arrays "labels", "predictions", "cost" and "ce" (cross-entropy). The last may be None.
        reference: The predictions of a baseline to compare with.
        extra: Further arrays to store, by name.
    """
    key_columns = _build_key_columns(job_state, split, state, reference)
    example_arrays = _build_example_arrays(arguments, reference, ())
    cost = arrays.to_numeric_or_string_array("cost", arguments["cost"])
    cost = _validate_float_array(
        "cost",
        np.full(example_arrays["labels"].shape, cost) if cost.ndim == 0 else cost,
        example_arrays["labels"].shape,
    )
    with np.errstate(over="ignore", invalid="ignore"):
        if not (np.isfinite(cost.mean()) and (cost >= 0).all()):
            raise InputError("cost must be a finite fraction of the full model's, 0 or more.")
    if not isinstance(extra := {} if extra is None else extra, Mapping):
        raise InputError(f"extra must be a dict of arrays, not {type(extra).__name__}.")
    if reserved_names := {"labels", "predictions", "cost", "ce", "reference"} & extra.keys():
        raise InputError(f'extra cannot hold "{min(reserved_names)}": pass it as the argument of that name.')
    limits.validate_name("A policy's name", name)

    example_arrays["cost"] = cost
    key_columns |= {"name": name, "arrays_sha256": files.store_arrays(job_state, {**extra, **example_arrays})}
    job_state.add(kinds.POLICY_OUTCOME, [key_columns | compute_policy_metrics(example_arrays)])


def _build_key_columns(
    job_state: RunningJob, split: str, state: Mapping[str, Any], reference: Reference | None
) -> dict[str, Any]:
    if reference is not None and not isinstance(reference, Reference):
        raise InputError('reference must be a sealbook.Reference, such as Reference("full", predictions).')
    limits.validate_text("The name of a split", split)
    resolved_split = job_state.resolve_split(split, "exposed")
    return {
        **state,
        "split": resolved_split,
        "stands_for": None if resolved_split == split else split,
        "reference": reference and limits.validate_name("A reference's name", reference.name),
    }


def _build_example_arrays(
    arguments: Mapping[str, ArrayLike | None], reference: Reference | None, leading_shape: tuple[int, ...]
) -> arrays.Arrays:
    labels = _validate_integer_array("labels", arguments["labels"], None, 0)
    shape = (*leading_shape, len(labels))
    example_arrays: arrays.Arrays = {
        "labels": labels,
        "predictions": _validate_integer_array("predictions", arguments["predictions"], shape, -1),
    }
    if reference is not None:
        example_arrays["reference"] = _validate_integer_array(
            "the reference", reference.predictions, labels.shape, -1
        )
    # Evaluating many masks gives millions of predictions. With few classes, they fit in 16 bits.
    dtype = np.int16 if max(int(array.max()) for array in example_arrays.values()) < 2**15 else np.int64
    example_arrays = {name: array.astype(dtype, copy=False) for name, array in example_arrays.items()}
    if arguments["ce"] is not None:
        example_arrays["ce"] = _validate_float_array("ce", arguments["ce"], shape)
    return example_arrays


def _validate_numeric_array(description: str, value: Any, shape: tuple[int, ...] | None) -> NDArray[Any]:
    array = arrays.to_numeric_or_string_array(description, value)
    if array.dtype == object:
        raise InputError(f"{description} must hold numbers, not text. Number the classes from 0.")
    if shape is None and (array.ndim != 1 or not array.size):
        raise InputError.quoting(
            f"{description} must be a list with at least one entry", f", not an array of shape {array.shape}"
        )
    if shape is not None and array.shape != shape:
        raise InputError(
            f"{description} must have the shape {shape}, not {array.shape}.",
            without_values=f"{description} has the wrong shape.",
        )
    return array


def _validate_integer_array(
    description: str, value: Any, shape: tuple[int, ...] | None, minimum: int
) -> NDArray[Any]:
    """Convert `value` to an array of integers that are at least `minimum`, or raise `InputError`.

    The result may have any dtype that casts safely to int64.

    Args:
        description: The name of `value` in error messages.
        shape: The required shape, or None for any non-empty one-dimensional array.
    """
    array = _validate_numeric_array(description, value, shape)
    with np.errstate(invalid="ignore"):
        integers = array if np.can_cast(array.dtype, np.int64) else array.astype(np.int64)
    if (integers is not array and (integers != array).any()) or int(integers.min()) < minimum:
        raise InputError(f"{description} must be whole numbers from {minimum} up.")
    return integers


def _validate_float_array(description: str, value: Any, shape: tuple[int, ...]) -> NDArray[np.float64]:
    return _validate_numeric_array(description, value, shape).astype(np.float64, copy=False)
