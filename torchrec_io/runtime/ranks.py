"""Finding this process's rank and the world size."""

from __future__ import annotations

import os

import torch.distributed
from torch.utils.data import get_worker_info


def group_rank() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def find_rank(recorded: tuple[int, int] | None) -> tuple[int, int]:
    """From the process group, else from what was `recorded` when a worker was spawned, else from the environment."""
    if found := group_rank() or (get_worker_info() and recorded):
        return found
    world = int(os.environ.get("WORLD_SIZE") or 1)
    if world == 1:
        return 0, 1
    if not os.environ.get("RANK"):
        raise RuntimeError(
            f"WORLD_SIZE is {world}, but there is no process group yet and no RANK. Iterate after "
            "init_process_group(), or use .shard(rank, world_size)."
        )
    return int(os.environ["RANK"]), world
