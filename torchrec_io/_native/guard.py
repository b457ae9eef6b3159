"""Surviving a mapped file that shrinks or fails while it is being read.

Touching such a page raises SIGBUS, which would kill the process. Our handler puts a page of zeros in its place and
sets a flag; whoever reads guarded maps must then throw away what it read. Any other SIGBUS goes to the handler that
was there before. This is for 64-bit Linux only.
"""

from __future__ import annotations

import mmap
import platform
import signal
import sys
import weakref

import numpy as np
from numba import types

from .._support.machine import PORTABLE
from .jit import callback, gil_kernel, helper
from .memory import address, address_of, bytes_at, c_function, clear, item, load32, load64, named_array, set_item

AVAILABLE = not PORTABLE and sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")

_MAX_MAPS = 40_000  # Linux allows a process 65,530 in all.
_ACTION = 32  # Room, in words, for a `struct sigaction`: the handler, 16 words of mask, the flags, and more.
_FLAGS, _SIGINFO_ONSTACK_RESTART = 17, 0x18000004
_SIGBUS, _PAGE, _READABLE = int(signal.SIGBUS), mmap.PAGESIZE, mmap.PROT_READ
_ZEROS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10  # MAP_FIXED

# The words of the state: our action, the one before it, one to look at, the flag, and each map's start and stop.
_OURS, _BEFORE, _CURRENT, _FAULTED = range(0, 4 * _ACTION, _ACTION)
_RANGES = _FAULTED + 2
_state = np.zeros(_RANGES + 2 * _MAX_MAPS, np.int64)
_get_state = named_array("torchrec_io_guard", _state)
_free = list(range(len(_state) - 2, _RANGES - 2, -2))

_sigaction = c_function("sigaction", 3, types.int32)
_raise = c_function("raise", 1, types.int32)
_mmap = c_function("mmap", 6)


def guard(mapped: np.ndarray) -> bool:
    """Cover a map for as long as it lives. Says whether there was room."""
    try:
        row = _free.pop()
    except IndexError:
        return False
    _state[row : row + 2] = address_of(mapped), address_of(mapped) + len(mapped)
    weakref.finalize(mapped, _release, row).atexit = False
    return True


def _release(row: int) -> None:
    _state[row + 1] = 0
    _free.append(row)


def arm() -> bool:
    """Call before reading guarded maps, since others may replace the handler. Says whether the maps can be trusted."""
    if not _state[_OURS]:
        _state[_OURS + _FLAGS], _state[_OURS] = _SIGINFO_ONSTACK_RESTART, _on_signal()
    return _arm()


@helper
def has_faulted() -> bool:
    """Whether any guarded page has been replaced by zeros. Ask after reading."""
    return item(_get_state(), _FAULTED) != 0


@helper
def _action(which: int) -> int:
    return address(_get_state(), 8 * which, 8 * _ACTION)


@gil_kernel
def _arm() -> bool:
    state = _get_state()
    if _sigaction(_SIGBUS, 0, _action(_CURRENT)):
        return False
    if item(state, _CURRENT) != item(state, _OURS) and _sigaction(_SIGBUS, _action(_OURS), _action(_BEFORE)):
        return False
    return not has_faulted()


@callback
def _on_signal(number: int, info: int, context: int) -> None:
    state, details = _get_state(), bytes_at(info, 24)
    is_fault, place = 0 < load32(details, 8) < 0x80, load64(details, 16)
    for row in range(_RANGES, _RANGES + 2 * _MAX_MAPS if is_fault else _RANGES, 2):
        if item(state, row) <= place < item(state, row + 1):
            set_item(state, _FAULTED, 1)
            first = place & -_PAGE
            if _mmap(first, item(state, row + 1) - first, _READABLE, _ZEROS, -1, 0) != -1:
                return
    # Not ours. If the earlier handler passes it back to us, the next time it meets the default action.
    _sigaction(_SIGBUS, _action(_BEFORE), 0)
    clear(state, 8 * _BEFORE, 8 * _ACTION)
    if not is_fault:
        _raise(_SIGBUS)
