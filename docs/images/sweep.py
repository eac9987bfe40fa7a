"""The sweep in the picture of the web app: small networks on scikit-learn's digits."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier

import sealbook

study = sealbook.Study("digits", question="Which learning rate and width work best?", held_out=["test"])


@study.data
def load():
    """Return the digits data, shuffled with a fixed seed and split into train, val and test."""
    x, y = load_digits(return_X_y=True)
    row_indices = np.split(np.random.default_rng(0).permutation(len(y)), [1000, 1400])
    return {
        name: {"x": x[rows] / 16, "y": y[rows]}
        for name, rows in zip(("train", "val", "test"), row_indices, strict=True)
    }


@study.stage(grid={"lr": [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0], "width": [16, 64, 128], "seed": [1, 2]})
def train(job):
    """Train one network for 30 epochs, and log its losses and validation accuracy after each epoch."""
    data, val = job.split("train"), job.split("val")
    settings = {"learning_rate_init": job.params["lr"], "random_state": job.params["seed"]}
    model = MLPClassifier([job.params["width"]], solver="sgd", batch_size=64, **settings)
    for epoch in range(1, 31):
        model.partial_fit(data["x"], data["y"], classes=range(10))
        loss, accuracy = log_loss(val["y"], model.predict_proba(val["x"])), model.score(val["x"], val["y"])
        job.log({"train/loss": model.loss_, "val/loss": loss, "val/acc": accuracy}, step=epoch)
