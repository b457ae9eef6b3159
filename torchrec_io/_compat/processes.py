"""What we need of multiprocessing and torch.distributed beyond their public names."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing import active_children, context, process, reduction, synchronize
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


def send_along(find: Callable[[], Any], receive: Callable[[Any], None]) -> None:
    """Have each DataLoader worker that is spawned `receive` what `find` gives here, unless that is None.

    It travels with the event that torch gives every worker.
    """

    def reduce(event: synchronize.Event) -> Any:
        found = find()
        rebuild = (object.__new__, (type(event),)) if found is None else (_received, (receive, found))
        return *rebuild, vars(event)

    send_as(synchronize.Event, reduce)


def _received(receive: Callable[[Any], None], found: Any) -> synchronize.Event:
    receive(found)
    return object.__new__(synchronize.Event)


def group_store() -> Any:
    """The key-value store of the default process group, or None if torch does not show it."""
    import torch.distributed as dist

    if hasattr(dist.group.WORLD, "get_group_store"):
        return dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    return getattr(dist.distributed_c10d, "_get_default_store", lambda: None)()
