"""The progress bar for work that turns out to take long."""

from __future__ import annotations

import threading
from typing import Any

from tqdm import tqdm

_QUIET_SECONDS = 2


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitor thread would outlive the bar.


_Bar.set_lock(threading.RLock())  # Its default lock is a semaphore in /dev/shm.


def progress_bar(title: str, total: int | None, unit: str) -> Any:
    """A tqdm bar on standard error that shows only after two seconds."""
    return _Bar(desc=title, total=total, unit=unit, unit_scale=True, delay=_QUIET_SECONDS, leave=False)
