"""Moving batches to a device while the previous step runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch


class Transfer:
    """`begin` runs ahead, in a reading thread; `complete` runs when the item is handed out.

    Buffers come from torch's caching allocators, which reuse pinned memory only after the copies from it have ended,
    and device memory only after the kernels of every stream recorded on it have.
    """

    def __init__(self, device: torch.device, keep_on_cpu: Collection[str]) -> None:
        self._keep = keep_on_cpu
        self._stream = None
        if device.type == "cuda":
            device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            self._stream = torch.cuda.Stream(device)
        self._device = device

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An array to build a batch in."""
        if self._stream is None:
            return np.empty(shape, dtype)
        with torch.cuda.device(self._device):
            return torch.empty(shape, dtype=getattr(torch, np.dtype(dtype).name), pin_memory=True).numpy()

    def begin(self, item: Any) -> Any:
        if self._stream is None:
            return self._moved(item, lambda tensor: tensor.to(self._device))
        sources: list[torch.Tensor] = []
        copies: list[torch.Tensor] = []

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            sources.append(tensor.pin_memory() if tensor.is_cpu else tensor)
            copies.append(sources[-1].to(self._device, non_blocking=True))
            return copies[-1]

        with torch.cuda.stream(self._stream):
            moved = self._moved(item, copy)
        # The allocator does not follow pinned memory through NumPy, so the sources are kept until the copies end.
        # This thread waits for that, not the training loop, which then has nothing to wait for.
        self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
        return moved, copies

    def complete(self, begun: Any) -> Any:
        if self._stream is None:
            return begun
        moved, copies = begun
        stream = torch.cuda.current_stream(self._device)
        for tensor in copies:
            tensor.record_stream(stream)
        return moved

    def _moved(self, value: Any, move: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            value = torch.as_tensor(value)
        if isinstance(value, torch.Tensor):
            return move(value)
        if isinstance(value, Mapping):
            moved = {key: part if key in self._keep else self._moved(part, move) for key, part in value.items()}
            return moved if isinstance(value, dict) else type(value)(moved)  # type: ignore[call-arg]
        if isinstance(value, tuple):
            parts = [self._moved(part, move) for part in value]
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
        if isinstance(value, list) and not all(isinstance(part, str | bytes) for part in value[:1] + value[-1:]):
            return [self._moved(part, move) for part in value]
        return value
