"""Random permutations as functions: any position maps to its place without a table of the others."""

from __future__ import annotations

import hashlib

import numpy as np

from .._native.jit import I64, I64Out, helper, kernel
from .._native.memory import item, leading_zeros, multiply, set_item, shift_right
from .._native.search import find_cell


def key_of(*parts: object) -> int:
    """A 62-bit key. Hashing keeps nearby seeds and epochs unrelated."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 2


def uniform(key: int, first: int, count: int) -> np.ndarray:
    """Some of an endless run of numbers from 0 to 1, which are the same on every machine."""
    return (np.random.PCG64(key).advance(first).random_raw(count) >> 11) / (1 << 53)


def permute(positions: np.ndarray, count: int, key: int) -> np.ndarray:
    """Where a permutation of `range(count)` sends each position."""
    return permute_within(positions, np.array([0, count], np.int64), key)


def permute_within(positions: np.ndarray, bounds: np.ndarray, key: int) -> np.ndarray:
    """Like `permute`, but a position stays between the two `bounds` that hold it."""
    out = np.empty(len(positions), np.int64)
    if not _permute(np.ascontiguousarray(positions, np.int64), bounds, key, out, *np.empty((2, 500), np.int64)):
        raise IndexError(f"a position is outside {bounds[0]} to {bounds[-1]}")
    return out


def permute_blocks(positions: np.ndarray, count: int, block: int, key: int) -> np.ndarray:
    """A permutation that keeps runs of `block` together. A rotation moves their edges from one key to the next."""
    if block == 1:
        return permute(positions, count, key)
    whole = count // block
    blocks, within = np.divmod(positions, block)
    bounds = np.array([0, whole, whole + 1], np.int64)
    few = whole < len(positions)
    moved = permute_within(np.arange(whole + 1), bounds, key)[blocks] if few else permute_within(blocks, bounds, key)
    return (moved * block + within + key % count) % count


@helper
def _scramble(value: int) -> int:
    value = multiply(value ^ shift_right(value, 31), 0x5851F42D4C957F2D)
    return shift_right(multiply(value ^ shift_right(value, 29), 0x2545F4914F6CDD1D), 32)


@kernel
def _permute(positions: I64, bounds: I64, key: int, out: I64Out, values: I64Out, places: I64Out) -> bool:
    """A Feistel network over the next power of two, applied again until the result is in range.

    It takes a run of positions side by side, and then lists those that need another go.
    """
    first = count = cell_key = low_bits = low_mask = high_mask = turns = stop = 0
    while stop < len(positions):
        start, value = stop, positions[stop]
        if not first <= value < first + count:
            if not bounds[0] <= value < bounds[-1]:
                return False
            cell = find_cell(bounds, value)
            first, count = bounds[cell], bounds[cell + 1] - bounds[cell]
            cell_key = key ^ multiply(cell, 0x369DEA0F31A53F85)
            bits = max(64 - leading_zeros(count - 1), 6)  # Fewer bits would reach too few of the permutations.
            low_bits, turns = bits >> 1, 2 if bits > 14 else 6  # Narrow halves mix slowly.
            low_mask, high_mask = (1 << low_bits) - 1, (1 << (bits - low_bits)) - 1
        while stop < min(start + len(values), len(positions)) and first <= item(positions, stop) < first + count:
            set_item(out, stop, first)
            set_item(values, stop - start, item(positions, stop) - first)
            set_item(places, stop - start, stop)
            stop += 1
        left = stop - start if count > 1 else 0
        while left:
            for turn in range(0, 2 * turns, 2):
                for i in range(left):
                    high, low = item(values, i) >> low_bits, item(values, i) & low_mask
                    high ^= _scramble(cell_key ^ low ^ turn << 40) & high_mask
                    low ^= _scramble(cell_key ^ high ^ (turn + 1) << 40) & low_mask
                    set_item(values, i, high << low_bits | low)
            listed, left = left, 0
            for i in range(listed):
                value, place = item(values, i), item(places, i)
                set_item(out, place, first + value)
                set_item(values, left, value)
                set_item(places, left, place)
                left += value >= count
    return True
