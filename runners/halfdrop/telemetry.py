"""Compute detailed training statistics for several runs at once, named like `head.bias/momentum/rms`.

Every tensor's first axis is the run. So the thousands of small operations are launched once for all runs, and
all metrics are copied to the host together. The metrics are float64, and one that would be 0 / 0 is reported
as None. Each run has its own forward passes, so the other runs affect only the last digits of a float64.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from runners.depth.engines.interface import Examples
from runners.depth.evaluation import compute_cross_entropy
from runners.depth.model import LAYER_NAMES, Layer, Network

MetricTensors = dict[str, Tensor]  # each is [runs]
MetricValues = dict[str, float | None]


def copy_metrics_to_host(metrics: MetricTensors) -> list[MetricValues]:
    """Copy `metrics` from the device in one transfer, and return one dictionary for each training run.

    Each tensor in `metrics` holds one value for each run. A NaN is returned as None.
    """
    rows = torch.stack([metric.double() for metric in metrics.values()], dim=1).tolist()
    return [
        {name: None if math.isnan(value) else value for name, value in zip(metrics, row, strict=True)}
        for row in rows
    ]


def prefix_names(prefix: str, metrics: Mapping[str, Tensor]) -> MetricTensors:
    """Return `metrics` with `prefix` and a slash before each name."""
    return {f"{prefix}/{name}": metric for name, metric in metrics.items()}


def compute_classification_metrics(outputs: Tensor, labels: Tensor) -> MetricTensors:
    """Return loss and accuracy, overall and by class, and the confusion matrix as `confusion/TRUE/PREDICTED`.

    `outputs` are logits, [runs, examples, classes].
    """
    runs, count, classes = outputs.shape
    ce = compute_cross_entropy(outputs.flatten(0, 1), labels.repeat(runs)).view(runs, count)
    cells = labels * classes + outputs.argmax(2)
    confusion = ce.new_zeros(runs, classes**2).scatter_add_(1, cells, torch.ones_like(ce))
    confusion = confusion.view(runs, classes, classes)
    correct_counts, class_counts = confusion.diagonal(dim1=1, dim2=2), confusion.sum(2)
    by_class = {
        # A matrix product would round differently with the number of runs, which a resumed group changes.
        "ce": (ce[:, None] * F.one_hot(labels, classes).T.contiguous()).sum(2) / class_counts,
        "precision": correct_counts / confusion.sum(1),
        "recall": correct_counts / class_counts,
    }
    metrics = {
        "ce": ce.mean(1),
        "accuracy": correct_counts.sum(1) / count,
        "errors": count - correct_counts.sum(1),
        "zero_logits": _compute_true_fraction(outputs == 0),
    }
    for label in range(classes):
        metrics |= {f"class{label}/{name}": values[:, label] for name, values in by_class.items()}
        metrics |= {f"confusion/{label}/{other}": cell for other, cell in enumerate(confusion[:, label].T)}
    return metrics


def compute_parameter_metrics(
    networks: Sequence[Network],
    momenta: Sequence[Sequence[Layer]],
    gradients: Sequence[Sequence[Layer | None]],
    previous_networks: Sequence[Network] = (),
) -> MetricTensors:
    """Return statistics of each weight and bias tensor: its value, momentum, gradient and recent change.

    Each argument has one entry for each training run.

    Args:
        momenta: Each layer's SGD momentum.
        gradients: Each layer's gradient at the last step. None counts as zero here, and
            `drop_skipped_layer_gradient_metrics` later removes its metrics.
        previous_networks: The earlier weights from which the change (`displacement`) is measured, if any.
            They may be on the host, and are copied to the device one tensor at a time.
    """
    metrics: MetricTensors = {}
    for index, layer_name in enumerate(LAYER_NAMES):
        for part, part_name in enumerate(Layer._fields):
            value = torch.stack([network.layers[index][part] for network in networks])
            tensor_metrics = prefix_names("value", summarize_tensors(value))
            tensor_metrics |= prefix_names(
                "momentum", summarize_tensors(torch.stack([momentum[index][part] for momentum in momenta]))
            )
            zero = torch.zeros_like(value[0])
            last_gradients = [layer[part] if (layer := gradient[index]) else zero for gradient in gradients]
            tensor_metrics |= prefix_names("gradient", summarize_tensors(torch.stack(last_gradients)))
            if previous_networks:
                previous = torch.stack(
                    [network.layers[index][part].to(value.device) for network in previous_networks]
                )
                displacement = summarize_tensors(value - previous)
                tensor_metrics |= prefix_names(
                    "displacement",
                    displacement
                    | {"relative": displacement["l2"] / _flatten_to_float64(previous).norm(dim=1)},
                )
            metrics |= prefix_names(f"{layer_name}.{part_name}", tensor_metrics)
    return metrics


def drop_skipped_layer_gradient_metrics(
    values: MetricValues, gradient: Sequence[Layer | None]
) -> MetricValues:
    """Return the metrics `values` without the gradient metrics of each layer whose `gradient` is None.

    A layer has no gradient if the last training step skipped it.
    """
    skipped = [name for name, layer in zip(LAYER_NAMES, gradient, strict=True) if layer is None]
    absent = tuple(f"{name}.{part}/gradient/" for name in skipped for part in Layer._fields)
    return {name: value for name, value in values.items() if not name.startswith(absent)}


def compute_layer_metrics(networks: Sequence[Network], examples: Examples) -> MetricTensors:
    """Return statistics of each layer's input, affine output, output and gradients on `examples`."""
    passes = [_trace_layers(network, examples) for network in networks]
    source = examples.inputs.expand(len(networks), -1, -1)
    metrics: MetricTensors = {}
    input_metrics = summarize_activations(source)
    for name, traces in zip(LAYER_NAMES, zip(*passes, strict=True), strict=True):
        affine, output, error = map(torch.stack, zip(*traces, strict=True))
        output_metrics = summarize_activations(output)
        stages = {"input": input_metrics, "affine": summarize_activations(affine), "output": output_metrics}
        for stage, stage_metrics in (
            stages | {"gradient": summarize_example_gradients(error, source)}
        ).items():
            metrics |= prefix_names(f"{name}/{stage}", stage_metrics)
        source, input_metrics = output, output_metrics
    return metrics


class _Trace(NamedTuple):
    """One layer's values in a forward and backward pass, each with the shape [examples, outputs]."""

    affine: Tensor
    output: Tensor
    error: Tensor  # the gradient of each example's own loss at the affine output


def _trace_layers(network: Network, examples: Examples) -> list[_Trace]:
    with torch.enable_grad():
        states, affines = [examples.inputs.clone().requires_grad_()], []
        for index, layer in enumerate(network.layers):
            affine = F.linear(states[-1], *layer)
            is_head = index == len(network.layers) - 1
            bypass = states[-1][:, : affine.shape[1]] if index and not is_head and network.residual else 0
            affines.append(affine)
            states.append(affine if is_head else F.relu(bypass + affine))
        # Examples do not interact, so each row of the summed loss's gradient is that example's own.
        errors = torch.autograd.grad(compute_cross_entropy(states[-1], examples.labels).sum(), affines)
    return list(map(_Trace, map(Tensor.detach, affines), map(Tensor.detach, states[1:]), errors))


def summarize_tensors(tensors: Tensor) -> MetricTensors:
    """Return the mean, L2 norm, RMS and number of non-finite values of each run's slice of `tensors`."""
    values = _flatten_to_float64(tensors)
    l2 = values.norm(dim=1)
    return {
        "mean": values.mean(1),
        "l2": l2,
        "rms": l2 / math.sqrt(values.shape[1]),
        "non_finite": (~tensors.isfinite()).flatten(1).sum(1),
    }


def summarize_activations(values: Tensor) -> MetricTensors:
    """Summarise `values` [runs, examples, units], with the shares of zeros and dead (always zero) units."""
    zero = values == 0
    fractions = {"zero": zero, "non_positive": values <= 0, "dead": zero.all(1)}
    return summarize_tensors(values) | {
        name: _compute_true_fraction(flags) for name, flags in fractions.items()
    }


def summarize_example_gradients(errors: Tensor, inputs: Tensor) -> MetricTensors:
    """Return statistics of a linear layer's per-example weight gradients, such as their norms and variance.

    An example's weight gradient is the outer product of its row of `errors` and its row of `inputs`.

    Args:
        errors: The loss's gradient at the layer's output, as [runs, examples, outputs].
        inputs: The layer's input, as [runs, examples, inputs].
    """
    d, a = errors.double(), inputs.double()
    inner = (d @ d.mT) * (a @ a.mT)  # <G_i, G_j> = (d_i . d_j)(a_i . a_j), so no G is ever formed
    squares, adjacent = (products.diagonal(dim1=1, dim2=2) for products in (inner, inner.roll(-1, 2)))
    norms = squares.sqrt()
    mean_square, square_mean = squares.mean(1), inner.mean((1, 2)).clamp_min(0)
    return {
        "norm_mean": norms.mean(1),
        "norm_median": norms.quantile(0.5, dim=1),
        "norm_min": norms.amin(1),
        "norm_max": norms.amax(1),
        "norm_of_mean": square_mean.sqrt(),
        "noise": mean_square - square_mean,
        "diversity": torch.where(square_mean > 0, mean_square / square_mean, math.nan),
        "adjacent_cosine": (adjacent / (norms * norms.roll(-1, 1))).nanmean(1),
    }


def _flatten_to_float64(tensors: Tensor) -> Tensor:
    return tensors.flatten(1).double()


def _compute_true_fraction(flags: Tensor) -> Tensor:
    return _flatten_to_float64(flags).mean(1)
