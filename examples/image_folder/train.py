"""Train a classifier on a directory of images, laid out as DATA/SPLIT/CLASS/*.png, or test a saved one."""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import sealbook

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default="images")
parser.add_argument("--model", choices=["cnn", "linear"], default="cnn")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--checkpoint", type=Path, default="runs/model.pt")
parser.add_argument("--test", action="store_true", help="test the checkpoint, and do not train")
args = parser.parse_args()
job = sealbook.current_job()  # None when the script runs alone


def load(split):
    paths = job.split(split)["image"] if job else sorted((args.data / split).glob("*/*.png"))
    images = np.stack([np.asarray(Image.open(path).convert("L")) for path in paths])
    labels = [int(Path(path).parent.name) for path in paths]
    return torch.tensor(images).unsqueeze(1) / 255, torch.tensor(labels)


def build():
    if args.model == "linear":
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    return nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10))


@torch.no_grad()
def hits(model, split):
    images, labels = load(split)
    return (model.eval()(images).argmax(1) == labels).float()


def train(model):
    images, labels = load("train")
    optimiser = torch.optim.Adam(model.parameters(), lr=args.lr)
    for _ in range(args.epochs):
        for batch in torch.randperm(len(labels)).split(50):
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    accuracy = hits(model, "validation").mean()
    print(f"validation accuracy {accuracy:.3f}")
    args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), args.checkpoint)
    if job:
        job.log({"validation_accuracy": accuracy})
        job.file("model.pt", args.checkpoint)


def test(model):
    model.load_state_dict(torch.load(job.input("train").file("model.pt") if job else args.checkpoint))
    correct = hits(model, "test")
    print(f"test accuracy {correct.mean():.3f}")
    if job:
        job.scores("test", {"correct": correct})


if __name__ == "__main__":
    torch.manual_seed(args.seed)
    if args.test:
        test(build())
    else:
        train(build())
