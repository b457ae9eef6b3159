"""Resizing an image. `"bilinear"` is antialiased, and within one grey level of what Pillow gives more slowly."""

from __future__ import annotations

import functools

import numpy as np

from .native.jit import I64, U8, I64Out, U8Out, kernel
from .native.memory import load8, load32, store8, store32

# Weights have 13 bits, so a channel's weighted sum has 21 and three channels share one 64-bit multiplication.
_BITS, _LANE = 13, 21
_HALF = 1 << (_BITS - 1)


def resize(pixels: np.ndarray, out: np.ndarray, method: str) -> None:
    """Fill `out` from `pixels`. Both are `[height, width, channels]`, and for `"bilinear"` contiguous uint8."""
    height, width, channels = pixels.shape
    if method == "nearest":
        rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip((height, width), out.shape))
        out[:] = pixels[rows].take(columns, axis=1)
        return
    sums, packed = np.empty(4 * width * channels + 12, np.uint8), np.empty(width, np.int64)
    filters = *_filter(height, out.shape[0]), *_filter(width, out.shape[1])
    _bilinear(pixels.reshape(-1), channels, *filters, sums, packed, out.reshape(-1))


@functools.lru_cache(1024)
def _filter(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """For each new pixel, the first old one that it draws on, and equally many weights for each."""
    reach, centres = max(old / new, 1), (np.arange(new) + 0.5) * (old / new) - 0.5
    taps = min(int(np.ceil(2 * reach)), old)
    firsts = (np.floor(centres - reach).astype(np.int64) + 1).clip(0, old - taps)
    weights = (1 - abs(firsts[:, None] + np.arange(taps) - centres[:, None]) / reach).clip(0).cumsum(axis=1)
    # Rounding the running sums makes each pixel's weights add up to exactly one.
    return firsts, np.diff(np.rint(weights / weights[:, -1:] * (1 << _BITS)).astype(np.int64), prepend=0).ravel()


@kernel
def _bilinear(
    pixels: U8,
    channels: int,
    tops: I64,
    down: I64,
    lefts: I64,
    across: I64,
    sums: U8Out,
    packed: I64Out,
    out: U8Out,
) -> None:
    line, tall, wide = len(packed) * channels, len(down) // len(tops), len(across) // len(lefts)
    for y in range(len(tops)):
        for i in range(line + 3):
            store32(sums, 4 * i, _HALF)
        for tap in range(tall):
            weight, row = down[y * tall + tap], (tops[y] + tap) * line
            for i in range(line if weight else 0):
                store32(sums, 4 * i, load32(sums, 4 * i) + weight * load8(pixels, row + i))
        for first in range(0, channels, 3):
            for x in range(len(packed)):
                at = 4 * (x * channels + first)
                low = load32(sums, at) >> _BITS | load32(sums, at + 4) >> _BITS << _LANE
                packed[np.uint64(x)] = low | load32(sums, at + 8) >> _BITS << 2 * _LANE
            for x in range(len(lefts)):
                total, left = _HALF | _HALF << _LANE | _HALF << 2 * _LANE, lefts[x]
                for tap in range(wide):  # An unsigned index spares numba the test for a negative one.
                    total += across[np.uint64(x * wide + tap)] * packed[np.uint64(left + tap)]
                to = (y * len(lefts) + x) * channels + first
                store8(out, to, total >> _BITS)
                if channels - first > 1:
                    store8(out, to + 1, total >> _LANE + _BITS)
                if channels - first > 2:
                    store8(out, to + 2, total >> 2 * _LANE + _BITS)
