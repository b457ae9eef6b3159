"""Finding this process's rank and the world size."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch.distributed as dist


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def live_rank() -> tuple[int, int] | None:
    """From the process group, else from torch_xla or Horovod if the program has imported one."""
    if has_group():
        return dist.get_rank(), dist.get_world_size()
    if (xla := sys.modules.get("torch_xla.runtime")) and xla.world_size() > 1:
        return xla.global_ordinal(), xla.world_size()
    if (horovod := sys.modules.get("horovod.torch")) and horovod.is_initialized():
        return horovod.rank(), horovod.size()
    return None


def find_rank(recorded: tuple[int, int] | None) -> tuple[int, int]:
    """What was `recorded` when this worker was started, else the live rank, else that of the environment."""
    if found := recorded or live_rank():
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


def group_members(group: Any) -> tuple[int, tuple[int, ...]] | None:
    """This process's rank in a process group or a device mesh of one dimension, and the global rank of each member."""
    if hasattr(group, "get_group"):
        if group.ndim != 1:
            names = group.mesh_dim_names
            raise ValueError(
                f"the mesh has {group.ndim} dimensions, {names}; give the data-parallel one, as mesh['dp']"
            )
        group = group.get_group()
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        return None
    return dist.get_rank(group), tuple(dist.get_process_group_ranks(group))
