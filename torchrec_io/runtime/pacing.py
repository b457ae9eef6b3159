"""How much to read in one task and with how many threads, from how long tasks have taken. Items never depend on it."""

from __future__ import annotations

import math
import os

from .._support.machine import usable_cores
from ..plan.order import Order

# Long enough to make the cost of handing over a task small, and short enough to stay in cache. A worker hands over
# nothing, and pays for every page that it touches for the first time.
_TASK, _WORKER_TASK = (0.001, 8 << 20), (0.0005, 1 << 20)
_PACKING_TASK = 0.008, 2 << 20  # Rows take many times the bytes of their records.
_TASK_RECORDS = 1 << 15
_AHEAD_BYTES = 256 << 20

# Short steps are bound by the GIL beyond four threads, and longer ones gain from more.
_FEWEST_THREADS, _MOST_THREADS, _SECONDS_PER_THREAD = 4, 16, 0.0006


class Pacer:
    """`together` is how many steps to put in a task even if that makes it up to so many times too long.

    With `has_maps`, tasks run users' code. Tasks that pack rows have more to set up, and so take longer, the more so
    if they do it from several datasets: `packs` is their number.
    """

    def __init__(
        self, order: Order, has_maps: bool, threads: int | None, in_worker: bool, together: int = 1, packs: int = 0
    ) -> None:
        self._record_size, self._together = order.layout.record_size, together
        self._seconds, most_bytes = _WORKER_TASK if in_worker else _TASK
        if packs:
            self._seconds, most_bytes = _PACKING_TASK[0] * min(packs, 2), _PACKING_TASK[1] * min(packs, 2)
        self._most = min(most_bytes / self._record_size, _TASK_RECORDS)
        if order.by_file:  # Tasks that spanned windows would need all their files at once.
            self._most = min(self._most, order.window / 8)
        self.least = 1 if has_maps else min(self._most / 8, 32)
        self._records, self._task_bytes, self._step_seconds, self._timed = self.least, 1.0, math.inf, 0
        self._chosen = _chosen_threads(in_worker) if threads is None else threads
        self._cores = usable_cores() if self._chosen is None else 0

    def steps(self, per_step: float) -> int:
        """The steps for the next task, if each has this many records."""
        steps = self._records / per_step
        return int(max(steps, min(self._together * steps, self._together, self._most / per_step)))

    def note(self, records: int, steps: int, seconds: float) -> None:
        self._records = max(self.least, min(self._most, records * min(self._seconds / max(seconds, 1e-6), 4)))
        self._task_bytes = records * self._record_size
        self._step_seconds, self._timed = min(self._step_seconds, seconds / steps), self._timed + 1

    def room(self) -> tuple[int, int, bool]:
        """The threads to use, how many tasks to have under way, and whether the caller helps with them."""
        threads, helps = self._chosen, False
        if threads is None:
            wanted = self._step_seconds / _SECONDS_PER_THREAD if self._timed > 8 else 0  # The first tasks warm up.
            threads = min(self._cores, max(_FEWEST_THREADS, min(round(wanted), _MOST_THREADS)))
            # With a thread on every core, the caller would push one aside for each batch that it takes.
            helps = threads == self._cores > 1
        return threads - helps, int(max(min(threads, 2), min(threads + 2, _AHEAD_BYTES / self._task_bytes))), helps


def _chosen_threads(in_worker: bool) -> int | None:
    if spelled := os.environ.get("TORCHREC_IO_THREADS"):
        if not spelled.isdigit():
            raise ValueError(f"TORCHREC_IO_THREADS must be a whole number, not {spelled!r}")
        return int(spelled)
    return 0 if in_worker else None  # Workers read ahead already.
