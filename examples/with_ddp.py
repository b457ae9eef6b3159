"""Plain DDP with checkpoints. Kill it at any time and start it again: it ends with the same weights.

torchrun --nproc-per-node 2 examples/with_ddp.py $(python examples/sentiment.py) checkpoint.pt
"""

from __future__ import annotations

import os
import sys

import numpy as np
import torch
import torch.distributed as dist
from sentiment import Model

import torchrec_io as rio


def drop_tokens(record: dict, rng: np.random.Generator) -> dict:
    return {**record, "ids": np.where(rng.random(len(record["ids"])) < 0.1, 0, record["ids"])}


def main(folder: str, checkpoint: str) -> None:
    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(Model().to(device))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    ds = rio.TFRecordDataset(folder).map(drop_tokens, rng=True)
    loader = rio.Loader(ds.shuffle(seed=1).batch(max_tokens=1024, by="ids"), device)

    parts = {"model": model, "optimizer": optimizer, "data": loader}
    if os.path.exists(checkpoint):
        for name, state in torch.load(checkpoint, "cpu").items():
            parts[name].load_state_dict(state)

    def save() -> None:
        if dist.get_rank() == 0:  # Rank 0's position serves every rank.
            torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint + ".new")
            os.replace(checkpoint + ".new", checkpoint)

    while loader.epoch < 3:
        for step, batch in enumerate(loader, 1):
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
            if step % 5 == 0:
                save()
    save()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
