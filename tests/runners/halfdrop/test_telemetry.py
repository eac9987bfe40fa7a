import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix, log_loss, precision_score, recall_score
from torch.nn import functional as F

from runners.depth.engines.interface import Examples
from runners.depth.model import LAYER_NAMES, Layer, initialise_network
from runners.halfdrop import telemetry

WIDTHS = (5, 20, 18, 16, 14, 12, 3)


def make_examples(count, seed=0):
    inputs = 10 * torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    return Examples(inputs, torch.arange(count) % 3)


def read_last_run_metrics(metrics):
    """Return the last run's values. A preceding run, if any, checks that runs are not mixed up."""
    return telemetry.copy_metrics_to_host(metrics)[-1]


def measure_classification(network, examples):
    outputs = [model.forward(examples.inputs) for model in (initialise_network(WIDTHS, 7), network)]
    return read_last_run_metrics(
        telemetry.compute_classification_metrics(torch.stack(outputs), examples.labels)
    )


def test_classification_agrees_with_scikit_learn():
    network, examples = initialise_network(WIDTHS, 1), make_examples(60)
    actual = measure_classification(network, examples)
    probabilities = network.forward(examples.inputs).double().softmax(1).numpy()
    true, predicted = examples.labels.numpy(), probabilities.argmax(1)
    assert actual["ce"] == pytest.approx(log_loss(true, probabilities))
    assert actual["errors"] == (true != predicted).sum()
    assert actual["accuracy"] == pytest.approx((true == predicted).mean())
    confusion = [[actual[f"confusion/{row}/{column}"] for column in range(3)] for row in range(3)]
    assert confusion == confusion_matrix(true, predicted).tolist()
    for name, measure in (("precision", precision_score), ("recall", recall_score)):
        values = measure(true, predicted, average=None, zero_division=math.nan)
        expected = [None if math.isnan(value) else value for value in values]
        assert [actual[f"class{label}/{name}"] for label in range(3)] == pytest.approx(expected)
    is_class2 = true == 2
    assert actual["class2/ce"] == pytest.approx(
        log_loss(true[is_class2], probabilities[is_class2], labels=range(3))
    )


def test_a_class_that_is_never_predicted_has_no_precision():
    network = initialise_network(WIDTHS, 1)
    network.layers[-1].weight.zero_()
    network.layers[-1].bias.copy_(torch.tensor([1.0, 0, 0]))
    actual = measure_classification(network, make_examples(6))
    assert (actual["class1/precision"], actual["class1/recall"]) == (None, 0)
    assert actual["zero_logits"] == pytest.approx(2 / 3)


def test_parameter_metrics_match_a_hand_calculation():
    previous = initialise_network(WIDTHS, 1)
    previous.layers[-1].bias.copy_(torch.tensor([3.0, 0, 4]))
    network = previous.copy()
    network.layers[-1].bias.add_(torch.tensor([0, 1.0, 0]))
    twos = [Layer(*(torch.full_like(tensor, 2) for tensor in layer)) for layer in network.layers]
    other, gradient = initialise_network(WIDTHS, 7), [*twos[:2], None, *twos[3:]]
    metrics = telemetry.compute_parameter_metrics(
        [other, network], [other.layers, twos], [other.layers, gradient], [network, previous]
    )
    actual = telemetry.drop_skipped_layer_gradient_metrics(read_last_run_metrics(metrics), gradient)
    assert actual["head.bias/value/mean"] == pytest.approx(8 / 3)
    assert actual["head.bias/value/l2"] == pytest.approx(math.sqrt(26))
    assert actual["head.bias/displacement/relative"] == pytest.approx(1 / 5)
    assert actual["stem.weight/momentum/rms"] == actual["branch1.weight/gradient/rms"] == 2
    assert "branch2.weight/gradient/rms" not in actual
    assert actual["branch2.weight/momentum/rms"] == 2


def test_activation_metrics_match_a_hand_calculation():
    actual = read_last_run_metrics(
        telemetry.summarize_activations(torch.tensor([[[0] * 4] * 2, [[0, -1, 0, math.inf], [0, 2, 3, 4]]]))
    )
    assert [actual[name] for name in ("zero", "non_positive", "dead", "non_finite")] == [
        3 / 8,
        4 / 8,
        1 / 4,
        1,
    ]


@settings(max_examples=10, deadline=None)
@given(st.integers(0, 999), st.integers(2, 7))
def test_probe_gradients_match_one_backward_pass_for_each_example(seed, count):
    network, examples = initialise_network(WIDTHS, seed), make_examples(count, seed)
    actual = read_last_run_metrics(
        telemetry.compute_layer_metrics([initialise_network(WIDTHS, 7), network], examples)
    )
    assert actual["head/output/mean"] == pytest.approx(
        network.forward(examples.inputs).mean().item(), abs=1e-5
    )
    weights = [layer.weight.requires_grad_() for layer in network.layers]
    losses = F.cross_entropy(network.forward(examples.inputs).double(), examples.labels, reduction="none")
    gradients = [torch.autograd.grad(loss, weights, retain_graph=True) for loss in losses]
    for index, layer in enumerate(LAYER_NAMES):
        g = torch.stack([example_gradients[index].flatten().double() for example_gradients in gradients])
        norms, mean = g.norm(dim=1), g.mean(0)
        expected = {
            "norm_mean": norms.mean(),
            "norm_median": norms.sort().values[[(count - 1) // 2, count // 2]].mean(),
            "norm_min": norms.min(),
            "norm_max": norms.max(),
            "norm_of_mean": mean.norm(),
            "noise": (g - mean).square().sum(1).mean(),
            "diversity": norms.square().mean() / mean.square().sum(),
            "adjacent_cosine": F.cosine_similarity(g, g.roll(-1, 0), eps=0).mean(),
        }
        for name, value in expected.items():
            assert actual[f"{layer}/gradient/{name}"] == pytest.approx(value.item(), rel=1e-3, abs=1e-6)


def test_zero_gradients_have_no_diversity_or_cosine():
    actual = read_last_run_metrics(
        telemetry.summarize_example_gradients(torch.zeros(1, 4, 2), torch.ones(1, 4, 3))
    )
    assert (actual["norm_max"], actual["diversity"], actual["adjacent_cosine"]) == (0, None, None)
