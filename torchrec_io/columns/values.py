"""The values that users give to writers."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_bfloat16(value: Any) -> bool:
    return is_tensor(value) and value.dtype is sys.modules["torch"].bfloat16


def as_array(value: Any) -> np.ndarray:
    """A tensor, array or list as an array, with bfloat16 as float32. Raises `ValueError` if that would lose a mask."""
    if is_tensor(value):
        return (value.float() if is_bfloat16(value) else value).numpy(force=True)
    if np.ma.is_masked(value):
        raise ValueError("is an array with masked values, which cannot be stored")
    return np.asarray(value)
