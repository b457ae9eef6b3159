"""How much to read in one task and with how many threads, from how long tasks have taken. Items never depend on it."""

from __future__ import annotations

import math
import os
import time

from .._support.machine import usable_cores
from ..plan.order import Order

# A task's seconds and its most bytes. It is long enough to make the cost of handing it over small, and short enough to
# stay in cache. A worker hands over nothing, and pays for each page that it first touches.
_TASK, _WORKER_TASK = (0.003, 8 << 20), (0.0005, 1 << 20)
# Packing has more to set up, the more so for a mix. Its rows take many times the bytes of their records.
_PACKING_TASK, _MIXED_PACKING_TASK = (0.008, 2 << 20), (0.016, 4 << 20)
_PART_SECONDS, _EXTENTS_AS_PARTS, _LONGEST = 0.002, 5, 0.1
_LONG_TASK_BYTES, _PART_BYTES = 3 << 20, 384 << 10
_TASK_RECORDS = 1 << 17
_AHEAD_BYTES = 288 << 20

# Whatever its size, a task takes about a millisecond from a loop that wants the GIL. So as a pass goes on, tasks grow
# until each feeds the loop for a while. A direct task puts each value straight into its batch, and needs no cache.
_FEEDS_SECONDS, _MOST_STEPS, _SHARE_OF_PASS = 0.1, 32, 1 / 12
_GROWN_TASK, _GROWN_DIRECT_TASK, _LEAST_DIRECT_BYTES = (0.008, 24 << 20), (0.04, 144 << 20), 16 << 20
_SHARE_OF_BYTES = 1 / 200  # More memory than before has to be faulted in, which a loop that waits would feel.
_KEEPS_UP, _FADING = 0.7, 0.8

# Short steps are bound by the GIL beyond four threads, and longer ones gain from more.
_FEWEST_THREADS, _MOST_THREADS, _SECONDS_PER_THREAD = 4, 16, 0.0006


class Pacer:
    """With `has_maps`, tasks run users' code. With `packs`, they pack rows. They read from `parts` datasets."""

    def __init__(
        self, order: Order, has_maps: bool, threads: int | None, in_worker: bool, packs: bool = False, parts: int = 1
    ) -> None:
        self._record_size = order.layout.record_size
        # Tasks that spanned windows would need all their files at once.
        self._most = min(_TASK_RECORDS, order.window / 8) if order.by_file else _TASK_RECORDS
        seconds, size = _WORKER_TASK if in_worker else _TASK
        if packs:
            seconds, size = _MIXED_PACKING_TASK if parts > 1 else _PACKING_TASK
        # Each dataset costs a task some time whatever its size, and so do a window's many extents.
        least = 0 if has_maps else min(_PART_SECONDS * (parts - 1 + _EXTENTS_AS_PARTS * order.by_file), _LONGEST)
        self._task = (
            (least, min(max(_LONG_TASK_BYTES, parts * _PART_BYTES), _TASK[1])) if least > seconds else (seconds, size)
        )
        self.least = 1 if has_maps else min(self._most / 8, self._task[1] / self._record_size / 8, 32)
        self._records, self._task_bytes, self._step_seconds, self._timed = self.least, 1.0, math.inf, 0
        self._chosen = _chosen_threads(in_worker) if threads is None else threads
        self._cores = usable_cores() if self._chosen is None else 0
        self._grows = not (has_maps or in_worker or packs) and self._chosen != 0
        self._began = self._noted = math.inf
        self._busy, self._bytes = 1.0, 0.0
        self._lately = 0.0, 0.0, 0.0  # Seconds that have passed, seconds of reading, and records.

    @property
    def is_large(self) -> bool:
        """Whether tasks have grown to take much memory."""
        return self._grows and self._task_bytes > 2 * _LEAST_DIRECT_BYTES

    def steps(self, per_step: float) -> int:
        """The steps for the next task, if each has this many records."""
        return int(self._records / per_step)

    def note(self, records: int, steps: int, seconds: float, placed: int = 0) -> None:
        """`placed` is the bytes that a direct task has written."""
        seconds, stored = max(seconds, 1e-6), max(records * self._record_size, 1)
        size, (most_seconds, most_bytes) = max(stored, placed), self._task
        # Padding counts against the cache, which only the plain task is meant to fit.
        wanted = records * min(most_seconds / seconds, most_bytes / (size if self._task == _TASK else stored))
        if self._grows:
            wanted = max(wanted, self._grown(records, steps, seconds, size, placed > 0))
        self._records = max(self.least, min(wanted, max(4 * records, self._records), self._most))
        self._task_bytes = size * max(self._records / max(records, 1), 1)
        self._step_seconds, self._timed = min(self._step_seconds, seconds / steps), self._timed + 1

    def _grown(self, records: int, steps: int, seconds: float, size: float, is_direct: bool) -> float:
        before, now = self._noted, time.perf_counter()
        self._began, self._noted = min(self._began, now), now
        passed, spent, read = self._lately
        interval = min(max(now - before, 0), 1.5 * max(_FEEDS_SECONDS, seconds))  # The loop may have had a break.
        passed, spent = _FADING * passed + interval, _FADING * spent + seconds
        self._lately = passed, spent, (read := _FADING * read + records)
        self._busy = busy = spent / max(passed, 1e-6)  # How many threads have been at work.
        self._bytes += size
        if not is_direct and busy > _KEEPS_UP:
            return 0
        most_seconds, most_bytes = _GROWN_DIRECT_TASK if is_direct else _GROWN_TASK
        most_seconds = min(most_seconds, max((now - self._began) * _SHARE_OF_PASS, self._task[0]))
        if busy > _KEEPS_UP:
            is_worth_it = not 0 < self._cores <= _FEWEST_THREADS  # So few threads do not queue for the GIL.
            affordable = min(_AHEAD_BYTES / (1 + busy), self._bytes * _SHARE_OF_BYTES, most_bytes) * is_worth_it
            most_bytes = max(int(affordable), _LEAST_DIRECT_BYTES)
        elif is_direct:
            most_bytes = min(most_bytes, int(size / steps * _MOST_STEPS))
        return min(records * min(most_seconds / seconds, most_bytes / size), _FEEDS_SECONDS * read / max(passed, 1e-6))

    def room(self) -> tuple[int, int, bool]:
        """The threads to use, how many tasks to have under way, and whether the caller helps with them."""
        threads, helps = self._chosen, False
        if threads is None:
            wanted = self._step_seconds / _SECONDS_PER_THREAD if self._timed > 8 else 0  # The first tasks warm up.
            threads = min(self._cores, max(_FEWEST_THREADS, min(round(wanted), _MOST_THREADS)))
            # With a thread on every core, the caller would push one aside for each batch that it takes.
            helps = threads == self._cores > 1
        least = min(threads, 1 + (self._busy > _KEEPS_UP))
        return threads - helps, int(max(least, min(threads + 2, _AHEAD_BYTES / self._task_bytes - 1))), helps


def _chosen_threads(in_worker: bool) -> int | None:
    if spelled := os.environ.get("TORCHREC_IO_THREADS"):
        if not spelled.isdigit():
            raise ValueError(f"TORCHREC_IO_THREADS must be a whole number, not {spelled!r}")
        return int(spelled)
    return 0 if in_worker else None  # Workers read ahead already.
