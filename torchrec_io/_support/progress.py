"""The progress bar for work that turns out to take long."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

_QUIET_SECONDS = 2
_set_up_until = -math.inf


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitor thread would outlive the bar.

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._updated = time.monotonic()

    def update(self, n: float = 1) -> bool | None:
        if _set_up_until > self._updated:
            self.unpause()
        self._updated = time.monotonic()
        return super().update(n)


_Bar.set_lock(threading.RLock())  # Its default lock is a semaphore in /dev/shm.


def progress_bar(title: str, total: int | None, unit: str) -> Any:
    """A tqdm bar on standard error that shows only after two seconds."""
    return _Bar(desc=title, total=total, unit=unit, unit_scale=True, delay=_QUIET_SECONDS, leave=False)


@contextlib.contextmanager
def setting_up() -> Iterator[None]:
    """Time spent in here, by one thread at once, neither makes a bar show nor counts in its rate."""
    global _set_up_until
    _set_up_until = math.inf
    try:
        yield
    finally:
        _set_up_until = time.monotonic()
