"""Train with Lightning, keep the epoch with the lowest validation loss, and score it on the test digits."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from sealbook import Job
from sealbook.lightning import SealbookLogger


class Classifier(lightning.LightningModule):
    def __init__(self, arm: str, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        if arm == "linear":
            self.layers: nn.Module = nn.Linear(64, 10)
        else:
            self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.layers(pixels)  # [examples, 64] -> [examples, 10]

    def training_step(self, batch: list[Tensor]) -> Tensor:
        pixels, digit = batch
        loss = nn.functional.cross_entropy(self(pixels), digit)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        pixels, digit = batch
        self.log("validation_loss", nn.functional.cross_entropy(self(pixels), digit))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.hparams["lr"])


def batches(job: Job, split: str) -> DataLoader:
    data = job.split(split)
    examples = TensorDataset(torch.tensor(data["pixels"]), torch.tensor(data["digit"]))
    return DataLoader(examples, batch_size=100, shuffle=split == "train")


def train(job: Job) -> None:
    lightning.seed_everything(job.params["seed"], verbose=False)
    device = torch.device(job.device)
    best = ModelCheckpoint(monitor="validation_loss", save_weights_only=True)
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=1 if device.index is None else [device.index],
        max_epochs=job.params["epochs"],
        logger=SealbookLogger(job),
        log_every_n_steps=5,
        callbacks=[best],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Classifier(job.params["arm"], job.params["lr"])
    trainer.fit(model, batches(job, "train"), batches(job, "validation"))
    job.file("best.ckpt", best.best_model_path)


def evaluate(job: Job) -> None:
    model = Classifier.load_from_checkpoint(job.input("train").file("best.ckpt"), map_location="cpu").eval()
    test = job.split("test")
    with torch.no_grad():
        predicted = model(torch.tensor(test["pixels"])).argmax(dim=1).numpy()
    job.scores("test", {"correct": predicted == test["digit"]})
