"""Write a small data set of varying lengths, and train on it with two DDP ranks."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile

import torch
import torch.distributed as dist
from sentiment import Model, write_data
from torch.utils.data import DataLoader

import torchrec_io as rio

RANKS = 2

NEXT = """
Each epoch gave every record once, split between the ranks, with no sampler or collate function.
Next: docs/tutorial.md goes from unknown files to a resumed two-rank run.
To look at files of your own: {command} inspect FILES"""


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
            where = f"{RANKS} ranks ({device.type})"
            print(f"  epoch {epoch}: {records:.0f} records on {where}, loss {loss / records:.4f}", flush=True)
    dist.destroy_process_group()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print("1. Writing labelled token sequences to TFRecord files in a temporary folder.", flush=True)
        print("   The first run ever also compiles the library's loops, which takes a few seconds.", flush=True)
        write_data(folder=folder)

        print("\n2. Opening the folder with no schema. This is what the dataset finds:\n", flush=True)
        print(rio.TFRecordDataset(folder))

        print(f"\n3. Starting {RANKS} DDP ranks, to train a small classifier on shuffled, padded batches.", flush=True)
        torch.multiprocessing.spawn(train, (folder,), RANKS)
    beside_python = shutil.which("torchrec-io", path=os.path.dirname(sys.executable))  # `make demo` activates no .venv.
    print(NEXT.format(command=os.path.relpath(beside_python) if beside_python else "torchrec-io"))


if __name__ == "__main__":
    main()
