"""Arrays of whole numbers, stored narrowly in checksummed pages so that any part can be read and checked alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from .._native.jit import I64, gil_kernel
from .._native.memory import item
from .._support.threads import LOOKUPS, in_threads
from ..errors import CorruptRecordError
from .datafile import DataFile

PAGE = 4096
_CRC = 4
_GAP, _LONGEST = 4 << 10, 4 << 20  # Ranges this close are asked for together, up to this length.


class Packing(NamedTuple):
    """Where an array lies among a file's packed bytes. One that is constant takes none.

    A page has its first `step` values in 8 bytes each, then `size` bytes for each value, then a CRC-32. With a `step`,
    those are differences from the value so many places before. `low` has been subtracted from them.
    """

    at: int
    length: int
    low: int
    size: int
    step: int
    high: int

    @classmethod
    def checked(cls, fields: Any, packed: int) -> Packing | None:
        """None unless the JSON value describes an array within so many bytes."""
        if type(fields) is not list or [type(n) is int and abs(n) < 1 << 62 for n in fields] != [True] * 6:
            return None
        found = cls(*fields)
        is_sound = min(found.at, found.length, found.step, found.high) >= 0 and found.size in (0, 1, 2, 4, 8)
        return found if is_sound and found.start_of(found.pages) <= packed else None

    @property
    def is_constant(self) -> bool:
        return not (self.size or self.step)

    @property
    def pages(self) -> int:
        return -(-self.length // PAGE)

    def start_of(self, page: int) -> int:
        if self.is_constant:
            return self.at
        return self.at + page * (8 * self.step + _CRC) + min(page * PAGE, self.length) * self.size

    def unpack(self, first: int, stop: int, data: Any, seed: int) -> np.ndarray | None:
        """The values of these pages, whose bytes are `data`, or None if they are damaged."""
        values, base = np.empty(min(stop * PAGE, self.length) - first * PAGE, np.int64), self.start_of(first)
        if len(data) != self.start_of(stop) - base:
            return None
        if self.is_constant:
            values[:] = self.low
        for page in () if self.is_constant else range(first, stop):
            start, out = self.start_of(page), values[(page - first) * PAGE :][:PAGE]
            body = memoryview(data)[start - base : self.start_of(page + 1) - base]
            if _crc(body[:-_CRC], seed, start) != body[-_CRC:] or (self.step and len(out) % self.step):
                return None
            out[:] = np.frombuffer(body, f"<u{self.size}", len(out), 8 * self.step) if self.size else 0
            out += self.low
            if self.step:
                out[: self.step] = np.frombuffer(body, "<i8", self.step)
                rows = out.reshape(-1, self.step)
                rows.cumsum(axis=0, out=rows)
        return values if not len(values) or values.view(np.uint64).max() <= self.high else None


def pack(values: np.ndarray, step: int, seed: int, out: bytearray) -> Packing:
    """Append values, none of them negative, to `out`. `seed` ties the checksums to the data that they describe."""
    step = step if PAGE % max(step, 1) == 0 else 0
    values = np.ascontiguousarray(values, np.int64)
    low, high, most = _extremes(values, step)
    size = next(size for size in (0, 1, 2, 4, 8) if high - low < 1 << 8 * size)
    packing = Packing(len(out), len(values), low, size, step, most)
    for start in () if packing.is_constant else range(0, len(values), PAGE):
        page = values[start : start + PAGE]
        rest = page[step:] - page[:-step] if step else page
        body = page[:step].astype("<i8").tobytes() + bytes(step * size)
        body += (rest - low).astype(f"<u{size}").tobytes() if size else b""
        out += body + _crc(body, seed, len(out))
    return packing


@gil_kernel
def _extremes(values: I64, step: int) -> tuple[int, int, int]:
    """The least and the most of what pages will hold after their first `step` values, and the largest value."""
    low, high, most = 1 << 62, -(1 << 62), 0
    for start in range(0, len(values), PAGE):
        for at in range(start, min(start + PAGE, len(values))):
            most = max(most, item(values, at))
            if at >= start + step:
                held = item(values, at) - (item(values, at - step) if step else 0)
                low, high = min(low, held), max(high, held)
    return (low, high, most) if low <= high else (0, 0, most)


def _crc(body: Any, seed: int, at: int) -> bytes:
    return isal_zlib.crc32(body, (seed ^ at) & 0xFFFFFFFF).to_bytes(_CRC, "little")


class Holder:
    """Bytes that are read in ranges: those of a `file`, whose `end` is at hand, or else just `end`."""

    def __init__(self, end: np.ndarray, file: DataFile | None = None) -> None:
        self.file, self._end = file, end.view(np.uint8)
        self._end_at = file.size - len(self._end) if file else 0

    def is_far(self, start: int) -> bool:
        return start < self._end_at and bool(self.file and self.file.is_remote)

    def read(self, start: int, stop: int) -> Any:
        """It gives fewer bytes if the file has been replaced or removed."""
        if start >= self._end_at or start == stop:
            return self._end[start - self._end_at :][: stop - start].data
        assert self.file
        try:
            return b"".join(self.file.pieces(start, stop))
        except CorruptRecordError:
            return b""


def read_ranges(ranges: Sequence[tuple[Holder, int, int]], take: Callable[[int, Any], None]) -> None:
    """Give `take` the number and bytes of each range. Neighbours are read together, and a store in many threads."""
    reads: list[list[Any]] = []
    for number in sorted(range(len(ranges)), key=lambda number: (id(ranges[number][0]), ranges[number][1])):
        holder, start, stop = ranges[number]
        if reads and (last := reads[-1])[0] is holder and start - last[2] <= _GAP and stop - last[1] <= _LONGEST:
            last[2] = max(last[2], stop)
            last[3].append(number)
        else:
            reads.append([holder, start, stop, [number]])

    def read(joined: list[Any]) -> None:
        holder, start, stop, numbers = joined
        data = memoryview(holder.read(start, stop))
        for number in numbers:
            take(number, data[ranges[number][1] - start : ranges[number][2] - start])

    in_threads(read, reads, min(sum(holder.is_far(start) for holder, start, *_ in reads), LOOKUPS))
