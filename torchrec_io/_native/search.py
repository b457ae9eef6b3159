"""Binary search for use in kernels."""

from __future__ import annotations

from .jit import I64, helper


@helper
def find_cell(bounds: I64, value: int) -> int:
    """The i for which `bounds[i] <= value < bounds[i + 1]`. There must be one."""
    cell, span = 0, len(bounds) - 1
    while span > 1:
        half = span >> 1
        cell += half & (bounds[cell + half] - value - 1) >> 63  # A branch here would be mispredicted half the time.
        span -= half
    return cell
