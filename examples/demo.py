"""Write a small data set of varying lengths, and train on it with two DDP ranks."""

from __future__ import annotations

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from sentiment import Model, write_data
from torch.utils.data import DataLoader

import torchrec_io as rio

RANKS = 2


def train(rank: int, folder: str) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    backend = "nccl" if gpus >= RANKS else "gloo"  # NCCL needs a GPU for each rank.
    dist.init_process_group(backend, f"file://{folder}/.ranks", rank=rank, world_size=RANKS)
    torch.set_num_threads(1)
    model = torch.nn.parallel.DistributedDataParallel(Model().to(device))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    # No schema, sampler or collate function: each rank gets its own records, and as many batches as the other.
    loader = DataLoader(rio.TFRecordDataset(folder).shuffle().batch(32), batch_size=None)
    for epoch in range(4):
        totals = torch.zeros(2, device=device)
        for batch in loader:
            loss = model(**{name: value.to(device) for name, value in batch.items()})["loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            totals += torch.stack([loss.detach(), loss.new_ones(())]) * len(batch["labels"])
        dist.all_reduce(totals)
        if rank == 0:
            loss, records = totals.tolist()
            print(f"epoch {epoch}: {records:.0f} records on {RANKS} ranks ({device.type}), loss {loss / records:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(train, (write_data(folder=scratch),), RANKS)
