"""The values that users give to writers."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import torch
    from numpy.typing import ArrayLike, DTypeLike

Array: TypeAlias = "ArrayLike | torch.Tensor"
DType: TypeAlias = "DTypeLike | torch.dtype"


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


def how_to_get_records(data: object) -> str | None:
    """Code that gives the records of what yields its keys instead: a DataFrame, or Hugging Face's dict of splits."""
    if hasattr(data, "itertuples"):
        return "data.to_dict('records')"
    return "data['train']" if isinstance(data, Mapping) and hasattr(data, "column_names") else None


def check_yields_records(data: object, method: str) -> None:
    if records := how_to_get_records(data):
        raise TypeError(f"a {type(data).__name__} yields its keys, not its records; call {method}({records})")


def advice_on_record(value: object, method: str) -> str:
    """The end of a message that refuses a value as one record. `method` is the writer's for many records."""
    if isinstance(value, tuple | list) and not (value and isinstance(value[0], Mapping)):
        return "; give its parts names, as in {'image': x, 'label': y}"
    if isinstance(value, str | bytes) or hasattr(value, "dtype"):
        return ""
    is_many = hasattr(value, "__iter__") or hasattr(value, "__getitem__")
    return f"; for all of its records, call {method}({how_to_get_records(value) or 'data'})" * is_many
