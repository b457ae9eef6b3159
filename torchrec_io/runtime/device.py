"""Moving batches to a device."""

from __future__ import annotations

import collections
import copy
import dataclasses
from collections.abc import Collection, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ..errors import unknown_feature


class Transfer:
    """Moves an item as it is handed out, the way a loop over a stock DataLoader does: pinned, and without waiting.

    It runs in the caller's thread and on its current stream. A call to CUDA from a reading thread, even one that only
    pins memory, would invalidate a graph that the caller is capturing. Torch reuses pinned memory only after its copy.
    """

    def __init__(self, device: torch.device, keep_on_cpu: Collection[str]) -> None:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._device, self._keep, self._pins = device, keep_on_cpu, device.type == "cuda"

    def __call__(self, item: Any) -> Any:
        for name in self._keep:
            if isinstance(item, Mapping) and name not in item:
                raise unknown_feature(name, item)
        if not self._pins:
            return self._each(item)
        with torch.cuda.device(self._device):  # Pinning would otherwise make a context on GPU 0.
            return self._each(item)

    def _move(self, value: Any) -> Any:
        # A subclass may keep its values elsewhere, and has a `to` of its own.
        if self._pins and type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided:
            if not (value.requires_grad or value.is_nested or value.is_quantized):
                return value.contiguous().pin_memory().to(self._device, non_blocking=True)
        moved = value.to(self._device)
        return value if moved is None else moved  # Some move in place.

    def _each(self, value: Any) -> Any:
        """The value with `_move` applied to each tensor or other object that has a `to`. Containers keep their type."""
        if type(value) is dict:
            return self._entries(value)
        if callable(getattr(type(value), "to", None)) and not self._keeps_part_of(value):
            return self._move(value)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            return self._move(torch.as_tensor(value, device="cpu"))
        if isinstance(value, MutableMapping):
            moved: Any = self._attributes(value) if dataclasses.is_dataclass(value) else copy.copy(value)
            for key, part in self._entries(value).items():
                moved[key] = part
            if getattr(value, "__dict__", None) is value:  # Its entries are its attributes.
                moved.__dict__ = moved
            return moved
        if isinstance(value, Mapping):
            return type(value)(self._entries(value))  # type: ignore[call-arg]
        if isinstance(value, tuple):
            parts = [self._each(part) for part in value]
            return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
        if isinstance(value, list | collections.deque) and not set(map(type, value)) <= {str, bytes}:
            moved = copy.copy(value)
            moved.clear()
            moved.extend(self._each(part) for part in value)
            return moved
        if isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
            return self._attributes(value)
        return value

    def _entries(self, mapping: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key: part if key in self._keep else self._each(part) for key, part in mapping.items()}

    def _attributes(self, value: Any) -> Any:
        moved = copy.copy(value)
        names = vars(value) if hasattr(value, "__dict__") else [field.name for field in dataclasses.fields(value)]
        for name, part in self._entries({name: getattr(value, name) for name in names}).items():
            object.__setattr__(moved, name, part)  # It may be frozen.
        return moved

    def _keeps_part_of(self, value: Any) -> bool:
        return isinstance(value, Mapping) and any(name in value for name in self._keep)
