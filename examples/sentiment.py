"""The data and the model that the training examples share: is a sequence mostly of high tokens or of low ones?"""

from __future__ import annotations

import os
import tempfile

import numpy as np
import torch

import torchrec_io as rio

VOCABULARY = 200


def write_data(records: int = 4000, folder: str | None = None) -> str:
    """Write sequences of 5 to 60 tokens to four shards, and return the folder."""
    folder, rng = folder or tempfile.mkdtemp(), np.random.default_rng(0)
    with rio.TFRecordWriter(os.path.join(folder, "train.tfrecord"), shards=4) as writer:
        for _ in range(records):
            label, length = int(rng.integers(2)), rng.integers(5, 61)
            writer.write({"ids": rng.integers(1 + 50 * label, 150 + 50 * label, length), "labels": label})
    return folder


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, 32, padding_idx=0)
        self.output = torch.nn.Linear(32, 2)

    def forward(self, ids: torch.Tensor, ids_length: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        mean = self.embedding(ids).sum(1) / ids_length[:, None]
        return {"loss": torch.nn.functional.cross_entropy(self.output(mean), labels)}


if __name__ == "__main__":
    print(write_data())
