"""Where arrays that may become part of a batch are made. Whoever reads can choose, for its own thread."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

import numpy as np

allocator: ContextVar[Callable[[tuple[int, ...], np.dtype], np.ndarray]] = ContextVar("allocator", default=np.empty)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return allocator.get()(shape, dtype)
