"""A stream and a scan of lengths on real ranks."""

import itertools
import json
import os
import sys

import pytest
from support import steps_of, torchrun, write_numbered

import torchrec_io as rio


def on_ranks():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank, calls = dist.get_rank(), []
    make = lambda: rio.Loader(rio.TFRecordDataset("data").stream(0, 2000).batch(4))  # noqa: E731
    batches = iter(loader := make())
    for _ in itertools.islice(batches, 300):
        dist.barrier()
    dist.broadcast_object_list(state := [loader.state_dict()])
    rest = steps_of(itertools.islice(batches, 20))
    os.environ["TORCHREC_IO_CACHE"] = os.path.abspath(f"machine{rank}")
    (resumed := make()).load_state_dict(state[0])
    assert steps_of(itertools.islice(resumed, 20)) == rest
    opened = len(resumed.dataset.source._index._open)

    mapped = rio.TFRecordDataset("data").map(lambda record: calls.append(1) or record)
    len(mapped.batch(max_tokens=100, by="x"))
    with open(f"{rank}.json", "w") as out:
        json.dump({"opened": opened, "calls": len(calls)}, out)
    dist.barrier()


@pytest.mark.slow
def test_rank_0s_state_tells_each_rank_its_files_and_ranks_share_a_scan_of_lengths(tmp_path):
    write_numbered(tmp_path / "data", [4] * 1024)
    torchrun(2, __file__, cwd=tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert all(rank["opened"] < 200 for rank in ranks)  # Each had read 300 files.
    assert sum(rank["calls"] for rank in ranks) < 1.1 * 4096


if __name__ == "__main__":
    sys.exit(on_ranks())
