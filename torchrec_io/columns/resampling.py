"""The one bilinear resize, antialiased as Pillow's is. It reads a part of an image in place, and may mirror it.

Blending whole rows suits vector instructions, and blending the pixels within a row does not. So it transposes, blends
rows, transposes back and blends rows again. That is Pillow's order too, so it rounds alike.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from .._native.jit import U8, U8Out, helper, kernel
from .._native.memory import BYTE, INT, WORD, load8, load32, pointer, primitive, store8, store32

_SHORT = ir.IntType(16)
_ONE, _FEW_TAPS = 0xFFFF, 16  # The sum of a result's weights, and the most of them for sums of 16 bits.
_RUN, _TILE = 32, 16  # The bytes that are blended at once, and the side of a square that is transposed at once.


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


def _blender(lanes: int, bits: int) -> Any:
    """Sums have `bits` bits. 16 are quicker than 32, but then each term is cut to 1/256 of a level."""

    @primitive(types.void, 8)
    def blend(context: Any, builder: Any, *arguments: Any) -> None:
        """blend(out, to, values, at, stride, weights, first, taps): the rounded, weighted sum of `taps` runs."""
        out, to, values, at, stride, weights, first, taps = arguments
        run, sums, wide = (ir.VectorType(ir.IntType(size), lanes) for size in (8, bits, 32))
        fraction = bits // 2
        half = 130 << (fraction - 8)  # A little more makes up for what is cut off, so that a tie rounds up.
        total = cgutils.alloca_once_value(builder, sums([half] * lanes))
        with cgutils.for_range(builder, taps) as loop:
            place = builder.add(at, builder.mul(loop.index, stride))
            row = builder.load(pointer(context, builder, values, place, WORD(lanes), run), align=1)
            place = builder.add(first, builder.mul(loop.index, WORD(4)))
            weight = builder.load(pointer(context, builder, weights, place, WORD(2), _SHORT), align=1)
            weight = builder.insert_element(ir.VectorType(_SHORT, lanes)(None), weight, INT(0))
            weight = builder.zext(builder.shuffle_vector(weight, weight, wide(None)), wide)
            if bits == 16:  # The high half of a product is one instruction.
                row = builder.zext(builder.shl(builder.zext(row, sums), sums([8] * lanes)), wide)
                term = builder.trunc(builder.lshr(builder.mul(row, weight), wide([16] * lanes)), sums)
            else:
                term = builder.mul(builder.zext(row, wide), weight)
            builder.store(builder.add(builder.load(total), term), total)
        result = builder.trunc(builder.lshr(builder.load(total), sums([fraction] * lanes)), run)
        builder.store(result, pointer(context, builder, out, to, WORD(lanes), run), 1)

    return blend


_blend_few, _blend_many, _blend_byte = _blender(_RUN, 16), _blender(_RUN, 32), _blender(1, 32)


@primitive(types.void, 6)
def _transpose_tile(
    context: Any, builder: Any, out: Any, to: Any, down: Any, values: Any, at: Any, stride: Any
) -> None:
    """Interleaving the upper rows with the lower ones four times transposes a square of 16."""
    half = _TILE // 2

    def row(array: Any, first: Any, apart: Any, number: int) -> Any:
        place = builder.add(first, builder.mul(apart, WORD(number)))
        return pointer(context, builder, array, place, WORD(_TILE), ir.VectorType(BYTE, _TILE))

    masks = [ir.VectorType(INT, _TILE)([start + i // 2 + i % 2 * _TILE for i in range(_TILE)]) for start in (0, half)]
    rows = [builder.load(row(values, at, stride, number), align=1) for number in range(_TILE)]
    for _ in range(4):
        rows = [builder.shuffle_vector(rows[i], rows[i + half], mask) for i in range(half) for mask in masks]
    for number, result in enumerate(rows):
        builder.store(result, row(out, to, down, number), 1)


@helper
def _transpose(out: U8Out, values: U8, at: int, height: int, width: int, stride: int) -> None:
    """The last tiles overlap those before them."""
    if min(height, width) < _TILE:
        for y in range(height):
            for x in range(width):
                store8(out, x * height + y, load8(values, at + y * stride + x))
        return
    for top in range(0, height, _TILE):
        for left in range(0, width, _TILE):
            y, x = min(top, height - _TILE), min(left, width - _TILE)
            _transpose_tile(out, x * height + y, height, values, at + y * stride + x, stride)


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
    for start in range(0, size, _RUN):
        i = min(start, size - _RUN)  # The last run overlaps the one before.
        if taps <= _FEW_TAPS:
            _blend_few(out, to + i, values, at + i, stride, table, entry, taps)
        else:
            _blend_many(out, to + i, values, at + i, stride, table, entry, taps)


@helper
def _blend(out: U8Out, row: int, values: U8, at: int, size: int, stride: int, table: U8, entry: int, taps: int) -> None:
    """Make one row of `size` bytes, as an entry of the table says, from those that are `stride` apart from `at` on."""
    entry *= 4 * (1 + taps)
    at, to, entry = at + load32(table, entry) * stride, row * size, entry + 4
    if size < _RUN:
        for i in range(size):
            _blend_byte(out, to + i, values, at + i, stride, table, entry, taps)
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
