"""What each rank runs under torchrun, with a cache of its own. It writes what it counted to `<rank>.json`."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import torchrec_io as rio
from torchrec_io.formats.tfrecord.source import TFRecordSource
from torchrec_io.storage import board


class Counting(IterableDataset):
    """Its worker is the first to need the index, and reads no record."""

    def __init__(self, ds):
        self.ds = ds

    def __iter__(self):
        yield len(self.ds.source) // 2


def run(case, ds, rank):
    if case in ("stock", "spawn"):
        context = "spawn" if case == "spawn" else "fork"
        return list(DataLoader(Counting(ds), None, num_workers=1, multiprocessing_context=context))
    if case == "Loader":
        return len(rio.Loader(ds.batch(4), num_workers=2))
    if case == "alone":
        return None if rank else len(ds.source)
    if case == "stuck":  # Rank 1 claims every file and reads none until rank 0 has finished.
        take = board.Parts.take

        def stall(self, part):
            if not stall.has_begun:
                stall.has_begun = [take(self, number) for number in range(12)]
                dist.barrier()
                dist.barrier()
            return take(self, part)

        stall.has_begun = False
        if rank:
            with (
                mock.patch.object(board.Parts, "take", stall),
                mock.patch("torchrec_io.storage.building.REQUESTS", 1),
            ):
                return len(ds.source)
        dist.barrier()
        with mock.patch.object(board, "PATIENCE", 0.2):
            count = len(ds.source)
        return dist.barrier() or count
    if case == "failing":
        try:
            if rank:
                with mock.patch.object(TFRecordSource, "scan", side_effect=OSError):
                    return len(ds.source)
        except OSError:
            return dist.barrier() or "OSError"
        dist.barrier()
    return len(ds.source)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    url, *cases = sys.argv[1:]
    rank, found = dist.get_rank(), {}
    os.environ["TORCHREC_IO_CACHE"] = os.path.abspath(f"cache{rank}")
    for case in cases:
        found[case] = run(case, rio.TFRecordDataset(f"{url}/{case}/{case}x@12"), rank)
        dist.barrier()
    Path(f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
