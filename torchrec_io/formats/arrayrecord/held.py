"""The open files and unpacked pieces that a process keeps for its next reads, for all its datasets together."""

from __future__ import annotations

import contextlib
import os
import resource
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from ...storage import cache

T = TypeVar("T")

_MOST_FILES, _MOST_PIECES = 1024, 2048


class Held:
    """Drops what was used longest ago. Thread-safe; two threads may both make an item, and then one is kept.

    An item of the cache keeps its space on the disk while it is held, so those are also bounded in bytes.
    """

    def __init__(self, most: Callable[[], int]) -> None:
        self._most = most
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._items: OrderedDict[tuple[object, Hashable], tuple[Any, int]] = OrderedDict()
        self._lock, self._size = threading.RLock(), 0  # The garbage collector may call `drop` at any time.

    def get(self, owner: object, key: Hashable, make: Callable[[], tuple[T, int]]) -> T:
        """`make` gives the item and its bytes in the cache."""
        with contextlib.suppress(KeyError):
            self._items.move_to_end((owner, key))
            return self._items[owner, key][0]
        made = make()
        with self._lock:
            if self._items.setdefault((owner, key), made) is made:
                self._size += made[1]
            most, room = self._most(), cache.limit() // 2
            while len(self._items) > 1 and (len(self._items) > most or self._size > room):
                self._size -= self._items.popitem(last=False)[1][1]
        return made[0]

    def drop(self, owner: object, key: Hashable = None) -> None:
        """One of an owner's items, or all."""
        with self._lock:
            for found in [(owner, key)] if key is not None else list(self._items):
                if found[0] is owner:
                    self._size -= self._items.pop(found, (None, 0))[1]


def _most_files() -> int:
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_FILES if allowed == resource.RLIM_INFINITY else min(allowed // 4, _MOST_FILES)


FILES, PIECES = Held(_most_files), Held(lambda: _MOST_PIECES)
