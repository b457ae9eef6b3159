"""Moving batches to a device while earlier steps run."""

from __future__ import annotations

import collections
import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from .._native.jit import I64, kernel
from .._native.memory import bytes_at
from .._native.memory import copy as copy_bytes
from ..errors import unknown_feature


class _Copy(NamedTuple):
    """Stands for a tensor that is `copies[dtype][number]` in this shape."""

    copies: dict[torch.dtype, Any]
    dtype: torch.dtype
    number: int
    shape: torch.Size


class Transfer:
    """`begin` runs ahead on several items, in a reading thread; `complete` runs as each is handed out.

    Every torch call in a reading thread makes the training loop wait for the GIL, so `begin` makes only a few for each
    dtype, however many tensors there are. Memory comes from torch's caching allocators, which reuse it only after the
    copies and the kernels of every stream recorded on it have ended.
    """

    def __init__(self, device: torch.device, keep_on_cpu: Collection[str]) -> None:
        self._keep = keep_on_cpu
        self._stream = None
        if device.type == "cuda":
            device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            self._stream = torch.cuda.Stream(device)
        self._device = device

    def begin(self, items: list[Any]) -> list[Any]:
        for name in self._keep:
            if items and isinstance(items[0], Mapping) and name not in items[0]:
                raise unknown_feature(name, items[0])
        if self._stream is None:
            return items
        waiting: dict[torch.dtype, Any] = collections.defaultdict(list)

        def note(tensor: Any) -> Any:
            if type(tensor) is not torch.Tensor:  # A subclass may keep its values elsewhere, and has a `to` of its own.
                return tensor
            if not tensor.is_cpu or tensor.layout != torch.strided or tensor.requires_grad or tensor.is_nested:
                return tensor
            is_plain = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
            waiting[tensor.dtype].append(tensor if is_plain else tensor.resolve_conj().resolve_neg().contiguous())
            return _Copy(waiting, tensor.dtype, len(waiting[tensor.dtype]) - 1, tensor.shape)

        noted = [self._each(item, note) for item in items]
        with torch.cuda.stream(self._stream):
            for dtype, tensors in waiting.items():
                sizes = [tensor.numel() for tensor in tensors]
                pinned = torch.empty(sum(sizes), dtype=dtype, pin_memory=True)
                _join(np.array([(t.data_ptr(), t.nbytes) for t in tensors], np.int64).ravel(), pinned.data_ptr())
                joined = pinned.to(self._device, non_blocking=True)
                # Views of one tensor would keep all of it alive, and an in-place change to one would count for all.
                waiting[dtype] = (
                    list(torch.ops.aten.split_with_sizes_copy(joined, sizes)) if len(sizes) > 1 else [joined]
                )
        self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
        return noted

    def complete(self, item: Any) -> Any:
        stream = self._stream and torch.cuda.current_stream(self._device)

        def claim(found: Any) -> Any:
            if type(found) is not _Copy:
                moved = found.to(self._device)
                return found if moved is None else moved  # Some move in place.
            copies = found.copies[found.dtype]
            tensor, copies[found.number] = copies[found.number], None
            tensor.record_stream(stream)
            return tensor if len(found.shape) == 1 else tensor.view(found.shape)

        return self._each(item, claim)

    def _each(self, value: Any, move: Callable[[Any], Any]) -> Any:
        """The value with `move` applied to each tensor or other object that has a `to`. Containers keep their type."""
        if type(value) is dict:
            return self._entries(value, move)
        if type(value) is _Copy or (callable(getattr(type(value), "to", None)) and not self._keeps_part_of(value)):
            return move(value)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            return move(torch.as_tensor(value))
        if isinstance(value, MutableMapping):
            moved: Any = self._attributes(value, move) if dataclasses.is_dataclass(value) else copy.copy(value)
            for key, part in self._entries(value, move).items():
                moved[key] = part
            if getattr(value, "__dict__", None) is value:  # Its entries are its attributes.
                moved.__dict__ = moved
            return moved
        if isinstance(value, Mapping):
            return type(value)(self._entries(value, move))  # type: ignore[call-arg]
        if isinstance(value, tuple):
            parts = [self._each(part, move) for part in value]
            return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
        if isinstance(value, list | collections.deque) and not set(map(type, value)) <= {str, bytes}:
            moved = copy.copy(value)
            moved.clear()
            moved.extend(self._each(part, move) for part in value)
            return moved
        if isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
            return self._attributes(value, move)
        return value

    def _entries(self, mapping: Mapping[Any, Any], move: Callable[[Any], Any]) -> dict[Any, Any]:
        return {key: part if key in self._keep else self._each(part, move) for key, part in mapping.items()}

    def _attributes(self, value: Any, move: Callable[[Any], Any]) -> Any:
        moved = copy.copy(value)
        names = vars(value) if hasattr(value, "__dict__") else [field.name for field in dataclasses.fields(value)]
        for name, part in self._entries({name: getattr(value, name) for name in names}, move).items():
            object.__setattr__(moved, name, part)  # It may be frozen.
        return moved

    def _keeps_part_of(self, value: Any) -> bool:
        return isinstance(value, Mapping) and any(name in value for name in self._keep)


@kernel
def _join(parts: I64, to: int) -> None:
    """Copy each (address, size) to the address `to`, end to end."""
    for i in range(0, len(parts), 2):
        size = parts[i + 1]
        copy_bytes(bytes_at(to, size), 0, bytes_at(parts[i], size), 0, size)
        to += size
