"""Sending batches from a worker without a new shared-memory file for each tensor.

When a worker's queue pickles a batch, its bytes go into one of the worker's reused memory files. The receiver maps
the file through /proc, copies them out and marks it free. So /dev/shm is not used, and no batch shares its memory.
"""

from __future__ import annotations

import functools
import io
import os
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ..storage.mapping import map_file

_INLINE = 16 << 10  # Up to this size the queue's pipe is quicker.
_BUSY, _START = 1, 64  # A slot's first byte is its state, and the batch starts a cache line later.
_KEPT_SLOTS, _KEPT_SIZE = 64, 32 << 20  # What the receiver keeps mapped.


class _Slot(NamedTuple):
    descriptor: int
    name: bytes
    memory: np.ndarray


_slots: list[_Slot] = []
_received: dict[tuple[int, bytes], np.ndarray] = {}
os.register_at_fork(after_in_child=_slots.clear)
os.register_at_fork(after_in_child=_received.clear)


class _Parcel(dict[Any, Any]):
    """A dict in a worker, which arrives as a plain one."""


def for_sending(batch: Any) -> Any:
    return _Parcel(batch) if type(batch) is dict and get_worker_info() is not None and _is_possible() else batch


@functools.cache
def _is_possible() -> bool:
    """Whether the process that we work for may open our memory files, judged by whether we may open its files."""
    try:
        os.close(os.memfd_create("torchrec_io"))
        os.listdir(f"/proc/{os.getppid()}/fd")
        return sys.platform == "linux" and os.readlink("/proc/self") == str(os.getpid())
    except (OSError, AttributeError):
        return False


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is _Parcel:
            return dict, (dict(value),)
        if type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided:
            try:
                return torch.from_numpy, (value.numpy(),)
            except (TypeError, RuntimeError):  # NumPy lacks the dtype, or the tensor needs its gradient.
                pass
        return NotImplemented


def _send(parcel: _Parcel) -> tuple[Any, ...]:
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(stream, 5, buffer_callback=buffers.append).dump(dict(parcel))
    parts = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
    sizes = [len(part) for part in parts]
    if sum(sizes) <= _INLINE:
        return _unpack, ([bytearray(part) for part in parts],)
    slot = _free_slot(_START + sum(sizes))
    slot.memory[0] = _BUSY
    _copy(parts, slot.memory, into_slot=True)
    return _receive, (os.getpid(), slot.descriptor, slot.name, len(slot.memory), sizes)


def _free_slot(size: int) -> _Slot:
    for slot in [slot for slot in _slots if slot.memory[0] != _BUSY]:
        if len(slot.memory) >= size:
            return slot
        _slots.remove(slot)
        os.close(slot.descriptor)
    descriptor, size = os.memfd_create("torchrec_io"), 2 * size  # Pages that are never touched cost nothing.
    os.ftruncate(descriptor, size)
    _slots.append(_Slot(descriptor, os.urandom(8), map_file(descriptor, size, writable=True)))
    return _slots[-1]


def _receive(pid: int, descriptor: int, name: bytes, size: int, sizes: list[int]) -> Any:
    memory = _received.get((pid, name))
    if memory is None:
        with open(f"/proc/{pid}/fd/{descriptor}", "r+b", buffering=0) as file:
            memory = map_file(file.fileno(), size, writable=True)
        for key in list(_received):
            if len(_received) >= _KEPT_SLOTS or not os.path.exists(f"/proc/{key[0]}"):
                _received.pop(key, None)
        if size <= _KEPT_SIZE:
            _received[pid, name] = memory
    parts = [np.empty(size, np.uint8) for size in sizes]
    _copy(parts, memory, into_slot=False)
    memory[0] = 0
    return _unpack(parts)


def _unpack(parts: list[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def _copy(parts: list[Any], memory: np.ndarray, into_slot: bool) -> None:
    at = _START
    for part in parts:
        own, shared = np.frombuffer(part, np.uint8), memory[at : at + len(part)]
        np.copyto(*((shared, own) if into_slot else (own, shared)))
        at += len(part)


ForkingPickler.register(_Parcel, _send)
