"""Sending batches from a worker without a new shared-memory file for each tensor.

When a worker's queue pickles a batch, the arrays that were made in slots are lent as they are. The rest is copied into
one more slot.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from .._compat.dataloader import worker_fetcher
from .._compat.processes import send_as
from ..columns.memory import allocator
from . import slots

_INLINE = 16 << 10  # Up to this size the queue's pipe is quicker.
_ALIGNMENT = 64


class _Sealed:
    """Arrives as its content."""

    def __init__(self, content: Any) -> None:
        self.content = content


class _Sealing:
    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate

    def __call__(self, data: Any) -> Any:
        return _Sealed(self.collate(data))


def seal_results() -> None:
    """In a worker that can lend memory, make batches in slots from now on, and send what its fetcher makes our way.

    No code of users' comes after that fetcher.
    """
    fetcher = get_worker_info() and worker_fetcher()
    if fetcher and slots.start_lending():
        collate = fetcher.collate_fn  # Read once, since threads of a wrapper may come here together.
        fetcher.collate_fn = collate if type(collate) is _Sealing else _Sealing(collate)
        allocator.set(slots.empty)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided:
            try:
                array = value.numpy()
            except (TypeError, RuntimeError):  # NumPy lacks the dtype, or the tensor needs its gradient.
                return NotImplemented
            if array.flags.c_contiguous and array.size:  # NumPy's own way takes three times as long.
                return _tensor, (array.shape, array.dtype.str, pickle.PickleBuffer(array.data))
            return torch.from_numpy, (array,)
        return NotImplemented


def _tensor(shape: tuple[int, ...], dtype: str, buffer: Any) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, buffer))


def _send(item: Any) -> tuple[Any, ...]:
    # Pickle hands large strings to `write` as they are, so they are copied only once.
    pieces, pickled = list[Any](), list[pickle.PickleBuffer]()
    _Pickler(SimpleNamespace(write=pieces.append), 5, buffer_callback=pickled.append).dump(item)
    buffers = [buffer.raw() for buffer in pickled]
    loans = [slots.lend(buffer) if len(buffer) >= slots.LARGE else None for buffer in buffers]
    parts = [pieces, *([buffer] for buffer, loan in zip(buffers, loans) if not loan)]
    sizes = [sum(map(len, part)) for part in parts]
    *starts, end = _starts(sizes)
    slot = slots.take(end) if end > _INLINE else None
    rest = bytearray(end) if slot is None else slot.data
    for at, part in zip(starts, parts):
        for piece in part:
            rest[at : (at := at + len(piece))] = piece
    return _receive, (rest if slot is None else _plain(slots.lend(slot)), sizes, list(map(_plain, loans)))


def _plain(loan: slots.Loan | None) -> tuple[Any, ...] | None:
    return loan and tuple(loan)  # It pickles faster.


def _starts(sizes: list[int]) -> list[int]:
    return list(itertools.accumulate(((size + _ALIGNMENT - 1) & -_ALIGNMENT for size in sizes), initial=0))


def _receive(rest: Any, sizes: list[int], loans: list[Any]) -> Any:
    may_keep = slots.may_keep()
    rest = slots.borrow(slots.Loan(*rest)) if isinstance(rest, tuple) else np.frombuffer(rest, np.uint8)
    parts = (rest[at : at + size] for at, size in zip(_starts(sizes), sizes))
    stream, buffers = next(parts), []
    for loan in loans:
        buffer = slots.borrow(slots.Loan(*loan)) if loan else next(parts)
        # An array that is kept alone, such as the labels, must not hold on to a slot many times its size.
        stays = may_keep and (loan or len(buffer) >= max(slots.LARGE, len(rest) // 8))
        buffers.append(buffer if stays else buffer.copy())
    return pickle.loads(stream.data, buffers=buffers)


send_as(_Sealed, lambda sealed: _send(sealed.content))
