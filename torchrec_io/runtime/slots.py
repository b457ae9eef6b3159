"""Slots: memory files that a DataLoader worker makes its batches in, lends to its parent, and then uses again.

The parent maps a slot through /proc, so /dev/shm is not used. A slot is filled again only once every array over it has
been dropped, in both processes.
"""

from __future__ import annotations

import functools
import math
import os
import sys
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np

from .._compat.processes import children
from .._native.mapping import map_file, memory_file, populate
from .._native.memory import address_of
from .._support.machine import PORTABLE

LARGE = 64 << 10
"""A smaller array is copied sooner than it is lent."""
_MOST_SLOTS = 96  # Each holds a descriptor in the worker.
_MOST_BORROWED, _MOST_FREE = 48, 24

# A slot starts with these words: loans that have ended, and whether it must not be filled again or has been closed.
_RETURNED, _RETIRED, _CLOSED = range(3)
_HEADER = 64


class Loan(NamedTuple):
    """Some bytes of a slot."""

    pid: int
    descriptor: int
    name: bytes
    room: int
    start: int
    size: int


class _Slot:
    def __init__(self, size: int) -> None:
        self.descriptor, self.name, self.lent = memory_file(), os.urandom(8), 0
        self.room = 2 * size  # Pages that are never touched cost nothing.
        try:
            os.ftruncate(self.descriptor, _HEADER + self.room)
            self.memory = map_file(self.descriptor, _HEADER + self.room, writable=True)
        except OSError:
            os.close(self.descriptor)
            raise
        populate(self.memory[: _HEADER + size])
        self.header, self.address = _header(self.memory), address_of(self.memory)
        self.user: Any = lambda: None

    def close(self) -> None:
        self.header[_CLOSED] = 1
        if not self.header[_RETIRED]:  # Free its pages, since the parent may have it mapped for a while yet.
            os.ftruncate(self.descriptor, _HEADER)
        os.close(self.descriptor)


class _State:
    def __init__(self) -> None:
        self.lock, self.lending = threading.RLock(), False
        self.slots: list[_Slot] = []
        self.mapped: dict[int, dict[bytes, np.ndarray]] = {}
        self.borrowed: dict[int, tuple[Any, Any]] = {}


_state = _State()


def _retire() -> None:
    """A child sees the arrays that we hold for as long as it lives, so their slots must never be filled again."""
    for header in [slot.header for slot in _state.slots] + [header for _, header in list(_state.borrowed.values())]:
        header[_RETIRED] = 1


os.register_at_fork(before=_retire, after_in_child=lambda: _State.__init__(_state))


def start_lending() -> bool:
    """Call in a worker. Says whether the parent may open our memory files, judged by whether we may open its files."""
    _state.lending = not PORTABLE and _can_lend(os.getpid())
    return _state.lending


@functools.cache
def _can_lend(pid: int) -> bool:
    try:
        os.close(memory_file())
        os.listdir(f"/proc/{os.getppid()}/fd")
        return sys.platform == "linux" and os.readlink("/proc/self") == str(pid)
    except (OSError, AttributeError):
        return False


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`np.empty` for what may become part of a batch. In a worker, a large array of numbers is in a slot."""
    if _state.lending and not dtype.hasobject and (size := math.prod(shape) * dtype.itemsize) >= LARGE:
        if (memory := take(size, _MOST_SLOTS * 3 // 4)) is not None:  # The rest are kept for sending.
            return np.ndarray(shape, dtype, memory)
    return np.empty(shape, dtype)


def take(size: int, most: int = _MOST_SLOTS) -> np.ndarray | None:
    """So many bytes of a slot, unless `most` slots are in use or the system will make no more."""
    with _state.lock:
        free = [slot for slot in _state.slots if slot.header[_RETURNED] == slot.lent and slot.user() is None]
        if len(_state.slots) - len(free) >= most:
            return None
        fitting = (slot for slot in free if size <= slot.room and not slot.header[_RETIRED])
        slot = min(fitting, key=lambda slot: slot.room, default=None)
        # A new slot takes the place of one that is of no use.
        for spare in free[_MOST_FREE:] if slot else [other for other in free if other.header[_RETIRED]] or free[:1]:
            if spare is not slot:
                _state.slots.remove(spare)
                spare.close()
        if slot is None:
            try:
                _state.slots.append(slot := _Slot(size))
            except OSError:  # The queue would drop a batch whose pickling failed, and the DataLoader would wait for it.
                return None
        memory = _own_view(slot.memory, _HEADER, size)
        slot.user = weakref.ref(memory)
        return memory


def lend(memory: Any) -> Loan | None:
    """A loan of these bytes, if they are in a slot. Each loan must be passed to `borrow`."""
    address = address_of(np.frombuffer(memory, np.uint8))
    with _state.lock:
        for slot in _state.slots:
            if 0 < address - slot.address < len(slot.memory):
                slot.lent += 1
                return Loan(os.getpid(), slot.descriptor, slot.name, slot.room, address - slot.address, len(memory))
    return None


def borrow(loan: Loan) -> np.ndarray:
    """The lent bytes. The loan ends when they and all views of them are dropped."""
    memory = _map(loan)
    view = _own_view(memory, loan.start, loan.size)
    ending = weakref.ref(view, _give_back)
    _state.borrowed[id(ending)] = ending, _header(memory)
    return view


def may_keep() -> bool:
    """False while the caller is holding on to many batches, which should then be copied."""
    return len(_state.borrowed) < _MOST_BORROWED


def _give_back(ending: Any, state: _State = _state) -> None:
    if found := state.borrowed.pop(id(ending), None):  # A forked child finds none.
        found[1][_RETURNED] += 1


def _map(loan: Loan) -> np.ndarray:
    """The slot, which stays mapped until it is closed or its worker's `Process` is dropped."""
    known = _state.mapped.get(loan.pid, {})
    if (memory := known.get(loan.name)) is None:
        with open(f"/proc/{loan.pid}/fd/{loan.descriptor}", "r+b", buffering=0) as file:
            memory = map_file(file.fileno(), _HEADER + loan.room, writable=True)
        for name in [name for name, other in known.items() if _header(other)[_CLOSED]]:
            del known[name]
        for child in () if loan.pid in _state.mapped else children():
            if child.pid == loan.pid:
                _state.mapped[loan.pid] = known
                weakref.finalize(child, _state.mapped.pop, loan.pid, None)
        known[loan.name] = memory
    return memory


def _header(memory: np.ndarray) -> memoryview:
    return memory.data[:_HEADER].cast("q")


def _own_view(memory: np.ndarray, start: int, size: int) -> np.ndarray:
    """A view that is the base of its own views, so it lives exactly as long as any of them."""
    return np.frombuffer(memory.data, np.uint8, size, start)
