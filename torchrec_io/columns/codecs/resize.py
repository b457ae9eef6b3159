"""Resizing an image. `"bilinear"` is antialiased, and within one grey level of what Pillow gives more slowly."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..._native.jit import I64, U8, U8Out, kernel
from ..._native.memory import address, copy, primitive

_BITS = 13  # Of a weight.
_RUN, _PIXEL = 64, 4


def resize(pixels: np.ndarray, out: np.ndarray, method: str) -> None:
    """Fill `out` from `pixels`. Both are `[height, width, channels]`, and for `"bilinear"` contiguous uint8."""
    height, width, channels = pixels.shape
    if method == "nearest":
        rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip((height, width), out.shape))
        out[:] = pixels[rows].take(columns, axis=1)
        return
    old, new = (np.empty(size * channels + _PIXEL, np.uint8) for size in (width, out.shape[1]))
    filters = *_filter(height, out.shape[0]), *_filter(width, out.shape[1])
    _bilinear(pixels.reshape(-1), channels, *filters, old, new, out.reshape(-1))


@functools.lru_cache(1024)
def _filter(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """For each new pixel, the first old one that it draws on, and equally many weights for each."""
    reach, centres = max(old / new, 1), (np.arange(new) + 0.5) * (old / new) - 0.5
    taps = min(int(np.ceil(2 * reach)), old)
    firsts = (np.floor(centres - reach).astype(np.int64) + 1).clip(0, old - taps)
    weights = (1 - abs(firsts[:, None] + np.arange(taps) - centres[:, None]) / reach).clip(0).cumsum(axis=1)
    # Rounding the running sums makes each pixel's weights add up to exactly one.
    return firsts, np.diff(np.rint(weights / weights[:, -1:] * (1 << _BITS)).astype(np.int64), prepend=0).ravel()


def _blender(lanes: int) -> Any:
    """`blend(to, at, stride, weights, taps)` stores the weighted mean of `taps` runs of `lanes` bytes.

    `to`, `at` and `weights` are addresses. As plain loops, which keep their sums in memory, it is half as fast.
    """
    run, sums = ir.VectorType(ir.IntType(8), lanes), ir.VectorType(ir.IntType(32), lanes)

    @primitive(types.void, 5)
    def blend(context: Any, builder: Any, to: Any, at: Any, stride: Any, weights: Any, taps: Any) -> None:
        def load(kind: Any, start: Any, step: Any) -> Any:
            place = builder.add(start, builder.mul(tap.index, step))
            return builder.load(builder.inttoptr(place, kind.as_pointer()), align=1)

        total = cgutils.alloca_once_value(builder, sums([1 << _BITS - 1] * lanes))
        with cgutils.for_range(builder, taps) as tap:
            weight = builder.insert_element(sums(None), load(sums.element, weights, stride.type(8)), stride.type(0))
            weight = builder.shuffle_vector(weight, weight, sums(None))
            term = builder.mul(builder.zext(load(run, at, stride), sums), weight)
            builder.store(builder.add(builder.load(total), term), total)
        mean = builder.trunc(builder.lshr(builder.load(total), sums([_BITS] * lanes)), run)
        builder.store(mean, builder.inttoptr(to, run.as_pointer()), align=1)

    return blend


_blend_run, _blend_pixel, _blend_byte = map(_blender, (_RUN, _PIXEL, 1))


@kernel
def _bilinear(
    pixels: U8, channels: int, tops: I64, down: I64, lefts: I64, across: I64, old: U8Out, new: U8Out, out: U8Out
) -> None:
    """Each new row is blended from old rows into `old`, and then from its own pixels into `new`."""
    line, size = len(old) - _PIXEL, len(new) - _PIXEL
    tall, wide = len(down) // len(tops), len(across) // len(lefts)
    for y in range(len(tops)):
        rows, weights = address(pixels, tops[y] * line, tall * line), address(down, 8 * y * tall, 8 * tall)
        for start in range(0, line, _RUN if line >= _RUN else 1):
            if line >= _RUN:
                at = min(start, line - _RUN)
                _blend_run(address(old, at, _RUN), rows + at, line, weights, tall)
            else:
                _blend_byte(address(old, start, 1), rows + start, line, weights, tall)
        for x in range(len(lefts)):
            source = address(old, lefts[x] * channels, (wide - 1) * channels + _PIXEL)
            weights = address(across, 8 * x * wide, 8 * wide)
            _blend_pixel(address(new, x * channels, _PIXEL), source, channels, weights, wide)
        copy(out, y * size, new, 0, size)
