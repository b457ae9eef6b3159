"""What we need of multiprocessing and torch.distributed beyond their public names."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing import active_children, context, process, reduction, synchronize
from typing import Any

_sent_along: list[tuple[Callable[[], Any], Callable[[Any], None]]] = []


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
    _sent_along.append((find, receive))

    def reduce(event: synchronize.Event) -> Any:
        found = [(receive, value) for find, receive in _sent_along if (value := find()) is not None]
        return *((_received, (found,)) if found else (object.__new__, (type(event),))), vars(event)

    send_as(synchronize.Event, reduce)


def _received(found: list[tuple[Callable[[Any], None], Any]]) -> synchronize.Event:
    for receive, value in found:
        receive(value)
    return object.__new__(synchronize.Event)


def group_store() -> Any:
    """The key-value store of the default process group, or None if torch does not show it."""
    import torch.distributed as dist

    if hasattr(dist.group.WORLD, "get_group_store"):
        return dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    return getattr(dist.distributed_c10d, "_get_default_store", lambda: None)()


def store_address() -> tuple[str, int] | str | None:
    """The host and port of that store, or the path of its file, or None if it is of another kind. It sends nothing."""
    store = group_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return (store.host, store.port) if hasattr(store, "port") else getattr(store, "path", None)
