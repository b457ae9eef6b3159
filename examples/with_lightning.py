"""Lightning saves and restores a DataModule's position with its checkpoints, and its metrics are exact.

python examples/with_lightning.py $(python examples/sentiment.py)
"""

from __future__ import annotations

import sys

import lightning
import torch
from sentiment import Model

import torchrec_io as rio


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Model()

    def training_step(self, batch: dict) -> torch.Tensor:
        return self.model(**batch)["loss"]

    def validation_step(self, batch: dict) -> None:
        self.log("loss", self.model(**batch)["loss"], prog_bar=True, sync_dist=True, batch_size=len(batch["labels"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)


def main(folder: str) -> None:
    train, validation = rio.TFRecordDataset(folder).split([0.9, 0.1])
    trainer = lightning.Trainer(max_epochs=2, logger=False)
    trainer.fit(Classifier(), rio.lightning.DataModule(train.shuffle().batch(32), validation.batch(32)))


if __name__ == "__main__":
    main(sys.argv[1])
