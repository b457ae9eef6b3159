"""What we need of multiprocessing and torch.distributed beyond their public names."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing import active_children, context, process, reduction
from typing import Any


def is_spawning() -> bool:
    """Whether what is being pickled is for a process that is being started."""
    return context.get_spawning_popen() is not None


def children() -> list[process.BaseProcess]:
    """`active_children` without its reaping of those that have ended, which is their DataLoader's business."""
    known = getattr(process, "_children", None)
    return active_children() if known is None else list(known)


def send_as(kind: type, reduce: Callable[[Any], Any]) -> None:
    """Have multiprocessing's queues pickle a class through `reduce`."""
    reduction.ForkingPickler.register(kind, reduce)


def group_store() -> Any:
    """The key-value store of the default process group, or None if torch does not show it."""
    import torch.distributed as dist

    if hasattr(dist.group.WORLD, "get_group_store"):
        return dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    return getattr(dist.distributed_c10d, "_get_default_store", lambda: None)()
