"""The processes that `multiprocessing` has started."""

import multiprocessing.process


def children() -> list[multiprocessing.process.BaseProcess]:
    """`active_children` without its reaping of those that have ended, which is their DataLoader's business."""
    known = getattr(multiprocessing.process, "_children", None)
    return multiprocessing.active_children() if known is None else list(known)
