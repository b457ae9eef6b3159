"""How much to read in one task and with how many threads, from how long tasks have taken. Items never depend on it."""

from __future__ import annotations

import math
import os
import time

from .._support.machine import usable_cores
from ..plan.order import Order

# A task's seconds, its most bytes, and the steps that it has even if they take as many times too long. It is long
# enough to make the cost of handing it over small, and short enough to stay in cache. A direct task needs no cache, as
# it puts each value straight into its batch. A worker hands over nothing, and pays for each page that it first touches.
_TASK, _DIRECT_TASK, _WORKER_TASK = (0.001, 8 << 20, 1), (0.003, 30 << 20, 8), (0.0005, 1 << 20, 1)
# Where all cores read and the loop waits, long tasks would make glibc give pages back and fault them in again.
_BUSY_TASK = 0.002, 16 << 20, 4
# Packing has more to set up, the more so for a mix. Its rows take many times the bytes of their records.
_PACKING_TASK, _MIXED_PACKING_TASK = (0.008, 2 << 20, 1), (0.016, 4 << 20, 1)
_PART_SECONDS, _EXTENTS_AS_PARTS, _LONGEST = 0.002, 5, 0.1
_LONG_TASK_BYTES = 3 << 20
_TASK_RECORDS = 1 << 15
_AHEAD_BYTES = 256 << 20

# Short steps are bound by the GIL beyond four threads, and longer ones gain from more.
_FEWEST_THREADS, _MOST_THREADS, _SECONDS_PER_THREAD = 4, 16, 0.0006


class Pacer:
    """With `has_maps`, tasks run users' code. With `packs`, they pack rows. They read from `parts` datasets."""

    def __init__(
        self, order: Order, has_maps: bool, threads: int | None, in_worker: bool, packs: bool = False, parts: int = 1
    ) -> None:
        self._record_size = order.layout.record_size
        # Tasks that spanned windows would need all their files at once.
        records = min(_TASK_RECORDS, order.window / 8) if order.by_file else _TASK_RECORDS
        tasks = (_WORKER_TASK,) * 3 if in_worker else (_TASK,) * 3 if has_maps else (_TASK, _DIRECT_TASK, _BUSY_TASK)
        if packs:
            tasks = (_MIXED_PACKING_TASK if parts > 1 else _PACKING_TASK,) * 3
        # Each dataset costs a task some time whatever its size, and so do a window's many extents.
        least = 0 if has_maps else min(_PART_SECONDS * (parts - 1 + _EXTENTS_AS_PARTS * order.by_file), _LONGEST)
        self._limits = [
            (
                max(seconds, least),
                min((_LONG_TASK_BYTES if least > seconds else size) / self._record_size, records),
                steps,
            )
            for seconds, size, steps in tasks
        ]
        self._seconds, self._most, self._together = self._limits[0]
        self.least = 1 if has_maps else min(self._most / 8, 32)
        self._records, self._task_bytes, self._step_seconds, self._timed = self.least, 1.0, math.inf, 0
        self._chosen = _chosen_threads(in_worker) if threads is None else threads
        self._cores = usable_cores() if self._chosen is None else 0
        self._noted = math.inf

    def steps(self, per_step: float) -> int:
        """The steps for the next task, if each has this many records."""
        steps = self._records / per_step
        return int(max(steps, min(self._together * steps, self._together, self._most / per_step)))

    def note(self, records: int, steps: int, seconds: float, is_direct: bool = False) -> None:
        before, self._noted = self._noted, time.perf_counter()
        is_busy = 1 < self._cores <= _FEWEST_THREADS and self._noted - before < 1.2 * seconds
        self._seconds, self._most, self._together = self._limits[is_direct * (1 + is_busy)]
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
