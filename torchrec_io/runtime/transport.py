"""Sending batches from a worker without a new shared-memory file for each tensor.

When a worker's queue pickles a batch, its bytes go into one of the worker's reused memory files. The receiver copies
them out through /proc and marks the file free. So nothing is left in /dev/shm, and all ends with the worker.
"""

from __future__ import annotations

import functools
import io
import os
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

_INLINE = 16 << 10  # Up to this size the queue's pipe is quicker.
_VECTORS = 512
_BUSY, _FREE = b"\1", b"\0"
_START = 4096

_slots: list[int] = []
os.register_at_fork(after_in_child=_slots.clear)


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
    slot = next((slot for slot in _slots if os.pread(slot, 1, 0) == _FREE), None)
    if slot is None:
        _slots.append(slot := os.memfd_create("torchrec_io"))
    os.pwrite(slot, _BUSY, 0)
    _transfer(os.pwritev, slot, parts)
    return _receive, (f"/proc/{os.getpid()}/fd/{slot}", sizes)


def _receive(path: str, sizes: list[int]) -> Any:
    parts = [np.empty(size, np.uint8).data for size in sizes]
    slot = os.open(path, os.O_RDWR)
    try:
        _transfer(os.preadv, slot, parts)
        os.pwrite(slot, _FREE, 0)
    finally:
        os.close(slot)
    return _unpack(parts)


def _unpack(parts: list[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def _transfer(call: Any, slot: int, parts: list[memoryview]) -> None:
    """Move all of `parts`; one system call may move only some."""
    parts, at, done = [part for part in parts if len(part)], _START, 0
    while done < len(parts):
        moved = call(slot, parts[done : done + _VECTORS], at)
        if not moved:
            raise OSError("a batch from a DataLoader worker was cut short")
        at += moved
        while done < len(parts) and moved >= len(parts[done]):
            moved -= len(parts[done])
            done += 1
        if moved:
            parts[done] = parts[done][moved:]


ForkingPickler.register(_Parcel, _send)
