"""Accelerate leaves a Loader alone, so the data is sharded once.

accelerate launch examples/with_accelerate.py $(python examples/sentiment.py)
"""

from __future__ import annotations

import sys

import torch
from accelerate import Accelerator
from sentiment import Model

import torchrec_io as rio


def main(folder: str) -> None:
    accelerator = Accelerator()
    model = Model()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.01))
    loader = rio.Loader(rio.TFRecordDataset(folder).shuffle().batch(32), accelerator.device)
    accelerator.register_for_checkpointing(loader)  # save_state() and load_state() now include the position.
    for epoch in range(2):
        for batch in loader:
            loss = model(**batch)["loss"]
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
        accelerator.print(f"epoch {epoch}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main(sys.argv[1])
