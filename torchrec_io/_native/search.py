"""Binary search, in kernels and for arrays."""

from __future__ import annotations

import numpy as np

from .jit import I64, I64Out, helper, kernel


@helper
def find_cell(bounds: I64, value: int) -> int:
    """The i for which `bounds[i] <= value < bounds[i + 1]`. There must be one."""
    cell, span = 0, len(bounds) - 1
    while span > 1:
        half = span >> 1
        cell += half & (bounds[cell + half] - value - 1) >> 63  # A branch here would be mispredicted half the time.
        span -= half
    return cell


def placed(bounds: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cell of each value, and how far into it the value is. It is quickest for values that come in runs."""
    cells, within = np.empty((2, len(values)), np.int64)
    if not _place(bounds, np.ascontiguousarray(values, np.int64), cells, within):
        raise IndexError(f"a record number is outside the {bounds[-1]} records")
    return cells, within


@kernel
def _place(bounds: I64, values: I64, cells: I64Out, within: I64Out) -> bool:
    cell, start, stop = 0, 0, 0
    for i in range(len(values)):
        if not start <= values[i] < stop:
            if not bounds[0] <= values[i] < bounds[-1]:
                return False
            cell = find_cell(bounds, values[i])
            start, stop = bounds[cell], bounds[cell + 1]
        cells[i], within[i] = cell, values[i] - start
    return True
