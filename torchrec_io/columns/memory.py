"""Where arrays that may become part of a batch are made. Whoever reads can choose, for its own thread."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

import numpy as np

from .._native.memory import address_of

_LARGEST_ANCHOR, _MOST_ANCHORS = 12 << 20, 8

allocator: ContextVar[Callable[[tuple[int, ...], np.dtype], np.ndarray]] = ContextVar("allocator", default=np.empty)


class Anchors:
    """Keeps glibc from giving back its heaps of 64 MiB between tasks, by holding on to one value in each.

    Otherwise the loop would wait while a heap is unmapped, and the next task would fault its pages in again.
    """

    def __init__(self) -> None:
        self._held: dict[int, np.ndarray | bytes] = {}

    def hold(self, value: np.ndarray | bytes) -> None:
        place, size = (id(value), len(value)) if isinstance(value, bytes) else (address_of(value), value.nbytes)
        if size <= _LARGEST_ANCHOR and len(self._held) < _MOST_ANCHORS:
            self._held.setdefault(place >> 26, value)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return allocator.get()(shape, dtype)
