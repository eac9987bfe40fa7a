"""Train one network for each arm and seed."""

from sklearn.neural_network import MLPClassifier

from sealbook import Job

HIDDEN_LAYERS = {"shallow": 1, "deep": 3}


def train(job: Job) -> None:
    data, validation = job.split("train"), job.split("validation")
    hidden = [job.params["width"]] * HIDDEN_LAYERS[job.params["arm"]]
    model = MLPClassifier(hidden, batch_size=32, random_state=job.params["seed"])
    for epoch in range(1, job.params["epochs"] + 1):
        model.partial_fit(data["x"], data["y"], classes=[0, 1])
        accuracy = model.score(validation["x"], validation["y"])
        job.log({"loss": model.loss_, "validation_accuracy": accuracy}, step=epoch)
    weights = {f"weight{i}": weight for i, weight in enumerate(model.coefs_)}
    biases = {f"bias{i}": bias for i, bias in enumerate(model.intercepts_)}
    job.checkpoint("final", weights | biases, epoch=job.params["epochs"])
