"""The one bilinear resize, antialiased as Pillow's is. It reads a part of an image in place, and may mirror it.

Blending whole rows suits vector instructions, and blending the pixels within a row does not. So it transposes, blends
rows, transposes back and blends rows again. That is Pillow's order too, so it rounds alike.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .._native.jit import U8, U8Out, helper, kernel
from .._native.memory import load8, load32, store8, store32
from .._native.pixels import RUN, TILE, blend_byte, blend_few, blend_many, transpose_tile

_ONE, _FEW_TAPS = 0xFFFF, 16  # The sum of a result's weights, and the most of them for sums of 16 bits.


class Span(NamedTuple):
    """Along one axis, the result shows what lies from `start` to `stop`, which is backwards for a mirror image.

    Only the pixels from `low` to before `high` are blended, as if there were no others.
    """

    start: float
    stop: float
    low: int
    high: int

    @classmethod
    def of(cls, start: int, stop: int) -> Span:
        return cls(start, stop, start, stop)

    def mirrored(self) -> Span:
        return Span(self.stop, self.start, self.low, self.high)

    def step(self, count: int) -> float:
        """The pixels to each of `count` results."""
        return abs(self.stop - self.start) / count

    def taps(self, count: int) -> int:
        """How many pixels are blended into each."""
        return min(math.ceil(2 * max(self.step(count), 1)), self.high - self.low)

    def needed(self, count: int) -> Span:
        """The same, without the pixels that no result depends on."""
        reach = max(self.step(count), 1) / 2 + 1
        low, high = math.floor(min(self.start, self.stop) - reach), math.ceil(max(self.start, self.stop) + reach)
        return Span(self.start, self.stop, max(self.low, low), min(self.high, high))

    def shrunk(self, factor: int) -> Span:
        """The same part of an image that is smaller by `factor`."""
        return Span(self.start / factor, self.stop / factor, self.low // factor, -(-self.high // factor))


def resample(pixels: np.ndarray, out: np.ndarray, rows: Span, columns: Span) -> None:
    """Fill `out`, which is contiguous and has the first channels of `pixels`. Both are uint8 `[height, width, 1-4]`."""
    (height, width, channels), (new_height, new_width, kept) = pixels.shape, out.shape
    assert pixels.dtype == out.dtype == np.uint8 and out.flags.c_contiguous and kept <= channels <= 4
    assert 0 <= rows.low < rows.high <= height and 0 <= columns.low < columns.high <= width
    down, across = rows.taps(new_height), columns.taps(new_width)
    table = np.empty(4 * max(new_height * (1 + down), new_width * (1 + across)), np.uint8)
    other = np.empty((rows.high - rows.low) * new_width * kept, np.uint8)
    one = np.empty(max((rows.high - rows.low) * (columns.high - columns.low) * channels, len(other)), np.uint8)
    sizes = width, channels, new_height, new_width, kept
    _resample(pixels.ravel(), out.ravel(), table, one, other, *sizes, *rows, down, *columns, across)


@helper
def _transpose(out: U8Out, values: U8, at: int, height: int, width: int, stride: int) -> None:
    """The last tiles overlap those before them."""
    if min(height, width) < TILE:
        for y in range(height):
            for x in range(width):
                store8(out, x * height + y, load8(values, at + y * stride + x))
        return
    for top in range(0, height, TILE):
        for left in range(0, width, TILE):
            y, x = min(top, height - TILE), min(left, width - TILE)
            transpose_tile(out, x * height + y, height, values, at + y * stride + x, stride)


@helper
def _weigh(table: U8Out, count: int, start: float, stop: float, low: int, high: int, taps: int) -> None:
    """For each result, write its first pixel (counted from `low`) and `taps` weights."""
    step = (stop - start) / count
    support = max(abs(step), 1.0)
    slope = 1 / support
    for i in range(count):
        centre = min(max(start + (i + 0.5) * step, low + 0.25), high - 0.25) - 0.5
        first, total, at = min(max(math.floor(centre - support) + 1, low), high - taps), 0.0, 4 * i * (1 + taps)
        for tap in range(taps):
            total += max(1 - abs(first + tap - centre) * slope, 0.0)
        store32(table, at, first - low)
        scale, so_far, given = _ONE / total, 0.0, 0
        for tap in range(taps):  # Rounding the running sum keeps the total exact.
            so_far += max(1 - abs(first + tap - centre) * slope, 0.0)
            weight = int(so_far * scale + 0.5) - given
            store32(table, at + 4 + 4 * tap, weight)
            given += weight


@helper
def _blend_runs(
    out: U8Out, to: int, values: U8, at: int, size: int, stride: int, table: U8, entry: int, taps: int
) -> None:
    for start in range(0, size, RUN):
        i = min(start, size - RUN)  # The last run overlaps the one before.
        if taps <= _FEW_TAPS:
            blend_few(out, to + i, values, at + i, stride, table, entry, taps)
        else:
            blend_many(out, to + i, values, at + i, stride, table, entry, taps)


@helper
def _blend(out: U8Out, row: int, values: U8, at: int, size: int, stride: int, table: U8, entry: int, taps: int) -> None:
    """Make one row of `size` bytes, as an entry of the table says, from those that are `stride` apart from `at` on."""
    entry *= 4 * (1 + taps)
    at, to, entry = at + load32(table, entry) * stride, row * size, entry + 4
    if size < RUN:
        for i in range(size):
            blend_byte(out, to + i, values, at + i, stride, table, entry, taps)
    elif taps == 2:  # The compiler unrolls a constant count.
        _blend_runs(out, to, values, at, size, stride, table, entry, 2)
    elif taps == 3:
        _blend_runs(out, to, values, at, size, stride, table, entry, 3)
    else:
        _blend_runs(out, to, values, at, size, stride, table, entry, taps)


@kernel
def _resample(
    pixels: U8,
    out: U8Out,
    table: U8Out,
    one: U8Out,
    other: U8Out,
    width: int,
    channels: int,
    new_height: int,
    new_width: int,
    kept: int,
    top: float,
    bottom: float,
    low_row: int,
    high_row: int,
    down: int,
    left: float,
    right: float,
    low: int,
    high: int,
    across: int,
) -> None:
    height = high_row - low_row
    _transpose(one, pixels, (low_row * width + low) * channels, height, (high - low) * channels, width * channels)
    _weigh(table, new_width, left, right, low, high, across)
    for x in range(new_width):
        for c in range(kept):
            _blend(other, x * kept + c, one, c * height, height, channels * height, table, x, across)
    _transpose(one, other, 0, new_width * kept, height, height)
    _weigh(table, new_height, top, bottom, low_row, high_row, down)
    for y in range(new_height):
        _blend(out, y, one, 0, new_width * kept, new_width * kept, table, y, down)
